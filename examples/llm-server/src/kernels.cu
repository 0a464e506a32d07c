// Each kernel takes what it reads, then what it writes, then three numbers. math.rs has the same arithmetic.
// `cursor` holds the position of the token to decode, and the length of the prompt. A block has 256 threads.

typedef unsigned short bf16;
const int WARPS = 8, HEAD = 64;

__device__ float widen(bf16 value) {
  return __uint_as_float((unsigned)value << 16);
}

__device__ bf16 narrow(float value) {
  unsigned bits = __float_as_uint(value);
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

__device__ float sum_of_warp(float value) {
  for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

extern "C" __global__ void embed(const bf16* table, const unsigned* tokens, const unsigned* cursor, float* hidden,
                                 unsigned width, unsigned, unsigned) {
  unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
  hidden[index] = widen(table[(size_t)tokens[cursor[0]] * width + index]);
}

// A warp for each row.
extern "C" __global__ void multiply(const bf16* matrix, const float* input, float* output, unsigned rows,
                                    unsigned columns, unsigned kind) {
  unsigned row = blockIdx.x * WARPS + threadIdx.x / 32, lane = threadIdx.x % 32;
  if (row >= rows) return;
  float sum = 0, squares = 0;
  for (unsigned column = 4 * lane; column < columns; column += 128) {
    ushort4 w = *(const ushort4*)(matrix + (size_t)row * columns + column);
    float4 x = *(const float4*)(input + column);
    sum += widen(w.x) * x.x + widen(w.y) * x.y + widen(w.z) * x.z + widen(w.w) * x.w;
    squares += x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w;
  }
  sum = sum_of_warp(sum);
  float normalised = sum / sqrtf(sum_of_warp(squares) / columns + 1e-6f);
  if (lane == 0) output[row] = kind == 0 ? normalised : kind == 1 ? fmaxf(normalised, 0) : output[row] + sum;
}

// A block for each head. Each warp takes every eighth token, and keeps a softmax of its own.
extern "C" __global__ void attend(const float* qkv, const unsigned* cursor, bf16* kv, float* output, unsigned width,
                                  unsigned layer, unsigned layers) {
  __shared__ float highests[WARPS], totals[WARPS], sums[WARPS][HEAD];
  unsigned position = cursor[0], head = blockIdx.x * HEAD, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  size_t per_token = (size_t)2 * layers * width;
  bf16* keys = kv + 2 * layer * width + head;
  if (threadIdx.x < 2 * HEAD) {
    unsigned offset = threadIdx.x / HEAD * width + threadIdx.x % HEAD;
    keys[position * per_token + offset] = narrow(qkv[width + head + offset]);
  }
  __syncthreads();

  float highest = -1e30f, total = 0, low = 0, high = 0;
  for (unsigned token = warp; token <= position; token += WARPS) {
    const bf16* key = keys + token * per_token + lane;
    float score = sum_of_warp(widen(key[0]) * qkv[head + lane] + widen(key[32]) * qkv[head + lane + 32]) / 8;
    float next = fmaxf(highest, score), kept = expf(highest - next), share = expf(score - next);
    low = low * kept + share * widen(key[width]);
    high = high * kept + share * widen(key[width + 32]);
    total = total * kept + share;
    highest = next;
  }
  sums[warp][lane] = low, sums[warp][lane + 32] = high;
  if (lane == 0) highests[warp] = highest, totals[warp] = total;
  __syncthreads();

  if (threadIdx.x >= HEAD) return;
  for (int other = 0; other < WARPS; other++) highest = fmaxf(highest, highests[other]);
  float sum = 0;
  total = 0;
  for (int other = 0; other < WARPS; other++) {
    float share = expf(highests[other] - highest);
    sum += share * sums[other][threadIdx.x], total += share * totals[other];
  }
  output[head + threadIdx.x] = sum / total;
}

// One block. Past the prompt it appends the best token, and it moves the cursor on.
extern "C" __global__ void choose(const float* logits, unsigned* tokens, unsigned* cursor, unsigned vocabulary,
                                  unsigned, unsigned) {
  __shared__ unsigned bests[256];
  unsigned best = 0;
  for (unsigned token = threadIdx.x; token < vocabulary; token += 256)
    if (logits[token] > logits[best]) best = token;
  for (int half = 256; half > 0; half /= 2) {
    if (half < 256 && threadIdx.x < half && logits[bests[threadIdx.x + half]] > logits[best])
      best = bests[threadIdx.x + half];
    if (threadIdx.x < half) bests[threadIdx.x] = best;
    __syncthreads();
  }
  if (threadIdx.x > 0) return;
  unsigned next = ++cursor[0];
  if (next >= cursor[1]) tokens[next] = best;
}
