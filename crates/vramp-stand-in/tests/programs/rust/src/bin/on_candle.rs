//! A small transformer on candle decodes eagerly, and then by replaying a CUDA graph of one step.
//!
//! It uses candle's default, the per-thread stream. With `--own-stream` it creates a stream.

use std::thread;

use candle_core::{D, DType, Device, Tensor};
use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use rust_programs::{Numbers, Result, checksum, timed};

const VOCABULARY: usize = 2048;
const LAYERS: usize = 4;
const HEADS: usize = 4;
const HEAD: usize = 64;
const WIDTH: usize = HEADS * HEAD;
/// Attention sees this many of the latest tokens, so every step has the same shapes.
const WINDOW: usize = 32;

const EAGER_BATCHES: [usize; 6] = [1, 24, 5, 64, 2, 13];
const EAGER_STEPS: usize = 48;
const GRAPH_BATCH: usize = 8;
const GRAPH_STEPS: usize = 64;

/// Weights spread evenly around zero, scaled so that a product keeps about the size of its input.
fn weights(numbers: &mut Numbers, rows: usize, columns: usize, device: &Device) -> Result<Tensor> {
    let scale = (3.0 / rows as f32).sqrt();
    let values = (0..rows * columns).map(|_| (numbers.below(2001) as f32 / 1000.0 - 1.0) * scale);
    Ok(Tensor::from_vec(values.collect(), (rows, columns), device)?)
}

fn normalize(x: &Tensor) -> Result<Tensor> {
    Ok(x.broadcast_div(&(x.sqr()?.mean_keepdim(D::Minus1)? + 1e-6)?.sqrt()?)?)
}

fn softmax(x: &Tensor) -> Result<Tensor> {
    let powers = x.broadcast_sub(&x.max_keepdim(D::Minus1)?)?.exp()?;
    Ok(powers.broadcast_div(&powers.sum_keepdim(D::Minus1)?)?)
}

/// Moves a window on by one token. It works in place, so that a replay sees the last one's work.
fn slide(window: &Tensor, newest: &Tensor) -> Result<()> {
    window.slice_set(&window.narrow(1, 1, WINDOW - 1)?.force_contiguous()?, 1, 0)?;
    Ok(window.slice_set(newest, 1, WINDOW - 1)?)
}

/// One layer's keys and values, each of shape `(batch * HEADS, WINDOW, HEAD)`.
struct Cache {
    keys: Tensor,
    values: Tensor,
}

struct Layer {
    query: Tensor,
    key: Tensor,
    value: Tensor,
    merge: Tensor,
    up: Tensor,
    down: Tensor,
}

impl Layer {
    fn new(numbers: &mut Numbers, device: &Device) -> Result<Self> {
        let mut matrix = |rows, columns| weights(numbers, rows, columns, device);
        Ok(Self {
            query: matrix(WIDTH, WIDTH)?,
            key: matrix(WIDTH, WIDTH)?,
            value: matrix(WIDTH, WIDTH)?,
            merge: matrix(WIDTH, WIDTH)?,
            up: matrix(WIDTH, 4 * WIDTH)?,
            down: matrix(4 * WIDTH, WIDTH)?,
        })
    }

    fn step(&self, x: &Tensor, cache: &Cache) -> Result<Tensor> {
        let input = normalize(x)?;
        let heads = |matrix| input.matmul(matrix)?.reshape(((), 1, HEAD));
        slide(&cache.keys, &heads(&self.key)?)?;
        slide(&cache.values, &heads(&self.value)?)?;
        let scores = (heads(&self.query)?.matmul(&cache.keys.t()?)? / (HEAD as f64).sqrt())?;
        let attended = softmax(&scores)?.matmul(&cache.values)?.reshape(x.shape())?;
        let x = (x + attended.matmul(&self.merge)?)?;
        let hidden = normalize(&x)?.matmul(&self.up)?.silu()?;
        Ok((x + hidden.matmul(&self.down)?)?)
    }
}

struct Model {
    device: Device,
    embedding: Tensor,
    layers: Vec<Layer>,
    output: Tensor,
}

impl Model {
    fn new(device: &Device) -> Result<Self> {
        let numbers = &mut Numbers::new(1);
        Ok(Self {
            device: device.clone(),
            embedding: weights(numbers, VOCABULARY, WIDTH, device)?,
            layers: (0..LAYERS).map(|_| Layer::new(numbers, device)).collect::<Result<_>>()?,
            output: weights(numbers, WIDTH, VOCABULARY, device)?,
        })
    }

    fn caches(&self, batch: usize) -> Result<Vec<Cache>> {
        let window = || Tensor::zeros((batch * HEADS, WINDOW, HEAD), DType::F32, &self.device);
        (0..LAYERS).map(|_| Ok(Cache { keys: window()?, values: window()? })).collect()
    }

    /// The input of a step. It is fixed, so that rounding cannot send two runs different ways.
    fn tokens(&self, batch: usize, step: usize) -> Result<Tensor> {
        let tokens = (0..batch).map(|row| ((row * 389 + step * step * 31) % VOCABULARY) as u32);
        Ok(Tensor::from_iter(tokens, &self.device)?)
    }

    /// Takes one token for each sequence, and returns the logits.
    fn step(&self, tokens: &Tensor, caches: &[Cache]) -> Result<Tensor> {
        let mut x = self.embedding.index_select(tokens, 0)?;
        for (layer, cache) in self.layers.iter().zip(caches) {
            x = layer.step(&x, cache)?;
        }
        Ok(normalize(&x)?.matmul(&self.output)?)
    }
}

fn download(tensor: &Tensor) -> Result<Vec<f32>> {
    Ok(tensor.flatten_all()?.to_vec1()?)
}

/// Prints a checksum of every bit, and a mean that tells rounding from damage if two runs differ.
fn print(stage: &str, values: &[f32]) {
    let sum = checksum(1, values.iter().map(|value| value.to_bits()));
    let mean = values.iter().map(|value| f64::from(value.abs())).sum::<f64>() / values.len() as f64;
    println!("{stage}: {sum:016x}, mean magnitude {mean:.5}");
}

/// Fails unless two results differ by no more than rounding.
fn compare(what: &str, left: &[f32], right: &[f32]) -> Result<()> {
    if !left.iter().zip(right).all(|(left, right)| (left - right).abs() < 0.01) {
        return Err(format!("{what} differ").into());
    }
    println!("{what} agree");
    Ok(())
}

/// Returns the sum of all steps' logits. The host waits for the GPU only at the end.
fn eager(model: &Model, batch: usize, steps: usize) -> Result<Vec<f32>> {
    let caches = model.caches(batch)?;
    let mut total = Tensor::zeros((batch, VOCABULARY), DType::F32, &model.device)?;
    for step in 0..steps {
        total = (total + model.step(&model.tokens(batch, step)?, &caches)?)?;
    }
    download(&total)
}

/// Does what [`eager`] does, with all steps but the first replayed from a graph.
fn replayed(model: &Model, batch: usize, steps: usize) -> Result<Vec<f32>> {
    let cuda = model.device.as_cuda_device()?;
    let stream = cuda.cuda_stream();
    let caches = model.caches(batch)?;
    let tokens = model.tokens(batch, 0)?;

    // candle uploads shapes and strides from short-lived vectors, which a graph cannot replay.
    // Under this guard it keeps them on the GPU, and the first step uploads all that a step needs.
    let keep_shapes = cuda.enable_cuda_graph_htod_cache();
    let mut total = model.step(&tokens, &caches)?;
    stream.synchronize()?;

    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)?;
    let logits = model.step(&tokens, &caches);
    // The logits are allocated in the graph and not freed there, so a second launch needs the flag.
    let graph = stream
        .end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH);
    drop(keep_shapes);
    let logits = logits?;
    let graph = graph?.ok_or("the capture gave no graph")?;

    for step in 1..steps {
        tokens.slice_set(&model.tokens(batch, step)?, 0, 0)?;
        graph.launch()?;
        total = (total + &logits)?;
    }
    let total = download(&total)?;

    // No launch is left to free the last logits.
    drop(logits);
    stream.synchronize()?;
    Ok(total)
}

/// Reads and drops a tensor on another thread.
fn hand_over(tensor: Tensor) -> Result<Vec<f32>> {
    // That thread's per-thread stream is not ordered after this one's.
    tensor.device().synchronize()?;
    let thread = thread::spawn(move || {
        let device = tensor.device().clone();
        // This also makes the context current, which the drop needs and does not do itself.
        let values = download(&tensor)?;
        drop(tensor);
        device.synchronize()?;
        Ok(values)
    });
    thread.join().expect("the other thread panicked")
}

fn main() -> Result<()> {
    let device = match std::env::args().nth(1).as_deref() {
        None => Device::new_cuda(0)?,
        Some("--own-stream") => Device::new_cuda_with_stream(0)?,
        Some(_) => return Err("usage: on_candle [--own-stream]".into()),
    };
    // A capture may not wait for the events that cudarc recorded before it.
    // SAFETY: the one tensor that goes to another stream does so after a synchronization.
    unsafe { device.as_cuda_device()?.disable_event_tracking() };
    let model = Model::new(&device)?;

    for batch in EAGER_BATCHES {
        print(&format!("warm-up, batch {batch}"), &eager(&model, batch, 2)?);
    }
    let totals: Vec<_> =
        timed(|| EAGER_BATCHES.iter().map(|&batch| eager(&model, batch, EAGER_STEPS)).collect())?;
    for (batch, total) in EAGER_BATCHES.iter().zip(&totals) {
        print(&format!("eager, batch {batch}"), total);
    }

    let logits = model.step(&model.tokens(GRAPH_BATCH, 0)?, &model.caches(GRAPH_BATCH)?)?;
    print("other thread", &hand_over(logits)?);

    let expected = eager(&model, GRAPH_BATCH, GRAPH_STEPS)?;
    print(&format!("eager, batch {GRAPH_BATCH}"), &expected);
    let total = replayed(&model, GRAPH_BATCH, GRAPH_STEPS)?;
    print(&format!("graph, batch {GRAPH_BATCH}"), &total);
    compare("graph and eager", &total, &expected)?;

    // cudarc keeps an error from a drop until the next call.
    drop(model);
    Ok(device.synchronize()?)
}
