//! One conversation's place on the GPU: a stream, a KV cache that grows in place, and a graph that decodes a token.

use anyhow::Result;
use device_cache::{DeviceCache, Instance, KernelArg, TypedBuffer, View};
use gpu_sleep::Region;
use graph_pool::{Graph, GraphPool};
use half::bf16;
use numa_host::PinnedCache;

use crate::kernels::{Kernel, Kernels};
use crate::math::Product;
use crate::model::{Matrix, Shape};
use crate::server::{Decode, Job, Tokens};

/// The tokens, the cursor that `kernels.cu` describes, and the KV cache.
type Memory = (TypedBuffer<u32>, TypedBuffer<u32>, TypedBuffer<bf16>);

pub struct Decoder {
    shape: Shape,
    graph: Graph,
    instance: Instance,
    pinned: PinnedCache,
    region: Region<Option<Memory>>,
}

/// What all decoders share.
pub struct Model<'a> {
    pub shape: Shape,
    pub weights: View<'a, bf16>,
    pub kernels: Kernels,
}

impl Decoder {
    /// For conversations of at most `context` tokens. Its KV cache has their addresses, and no memory yet.
    pub fn new(
        name: &str,
        model: &Model<'_>,
        context: usize,
        cache: &DeviceCache,
        pinned: &PinnedCache,
    ) -> Result<Self> {
        let (shape, mut region) = (model.shape, Region::new(cache, name, None)?);
        let instance = region.cache().new_instance()?;
        let kv = instance.alloc_growable(2 * context * shape.kv_per_token())?.into_typed()?;
        let mut memory = (instance.alloc_zeros(context)?, instance.alloc_zeros(2)?, kv);
        let capture = GraphPool::new(region.cache())?.capture(&instance)?;
        record_step(model, &mut memory, &instance)?;
        let graph = capture.finish()?;
        region.set_contents(Some(memory));
        Ok(Self { shape, graph, instance, pinned: pinned.clone(), region })
    }
}

fn awake(region: &mut Region<Option<Memory>>) -> Result<&mut Memory> {
    Ok(region.contents_mut()?.as_mut().expect("a decoder has its memory from the start"))
}

impl Decode for Decoder {
    fn start(&mut self, job: &Job) -> Result<Tokens> {
        self.region.wake()?;
        let ((tokens, cursor, kv), on) = (awake(&mut self.region)?, &self.instance);
        kv.resize(job.total * self.shape.kv_per_token())?;
        let prompt = self.pinned.alloc_copy(&job.prompt)?;
        prompt.upload_to(on, &mut tokens.slice_mut(..prompt.len())?)?;
        self.pinned.alloc_copy(&[job.cached as u32, prompt.len() as u32])?.upload_to(on, cursor)?;
        for _ in job.cached + 1..job.total {
            self.graph.launch(on)?;
        }
        let download = self.pinned.download_async(on, &tokens.slice(..job.total)?);
        Ok(Box::pin(async { Ok(download.await?) }))
    }

    fn evict(&mut self) -> bool {
        awake(&mut self.region).is_ok_and(|(.., kv)| !kv.is_empty() && kv.resize(0).is_ok())
    }

    fn sleep(&mut self) -> Result<()> {
        Ok(self.region.sleep()?)
    }

    fn is_out_of_memory(error: &anyhow::Error) -> bool {
        error.downcast_ref().is_some_and(device_cache::Error::is_out_of_memory)
            || error.downcast_ref().is_some_and(gpu_sleep::Error::is_out_of_memory)
    }
}

/// Decodes the token at the cursor. What it allocates comes from the graph's pool, and the graph keeps the rest.
#[allow(unsafe_code)]
fn record_step(model: &Model<'_>, (tokens, cursor, kv): &mut Memory, on: &Instance) -> Result<()> {
    let shape = model.shape;
    // SAFETY: each buffer is made as long as its kernel needs. `start` launches the graph only for positions that
    // the tokens and the KV cache have, and the server admits only tokens of the vocabulary.
    let launch = |kernel, reads: &[KernelArg<'_>], writes: &[KernelArg<'_>]| -> Result<()> {
        let (reads, writes) = (Vec::from_iter(reads), Vec::from_iter(writes));
        unsafe { model.kernels.launch(on, kernel, &reads, &writes) }
    };
    let floats = |len: usize| anyhow::Ok(on.alloc(4 * len)?.into_typed::<f32>()?);
    let weights = |matrix: Matrix| model.weights.slice(matrix.range())?.read_on(on);
    let multiply = |matrix, input: &TypedBuffer<f32>, output: &mut TypedBuffer<f32>, kind| {
        launch(
            Kernel::Multiply(matrix, kind),
            &[weights(matrix)?, input.read_on(on)?],
            &[output.write_on(on)?],
        )
    };

    let mut hidden = floats(shape.width)?;
    let inputs = [weights(shape.embedding())?, tokens.read_on(on)?, cursor.read_on(on)?];
    launch(Kernel::Embed(shape), &inputs, &[hidden.write_on(on)?])?;
    drop(inputs);
    for layer in 0..shape.layers {
        let [for_qkv, output, up, down] = shape.layer(layer);
        let (mut qkv, mut attended, mut wide) =
            (floats(for_qkv.rows)?, floats(shape.width)?, floats(up.rows)?);
        multiply(for_qkv, &hidden, &mut qkv, Product::Normalised)?;
        launch(
            Kernel::Attend(shape, layer),
            &[qkv.read_on(on)?, cursor.read_on(on)?],
            &[kv.write_on(on)?, attended.write_on(on)?],
        )?;
        multiply(output, &attended, &mut hidden, Product::Added)?;
        multiply(up, &hidden, &mut wide, Product::Rectified)?;
        multiply(down, &wide, &mut hidden, Product::Added)?;
    }
    let mut logits = floats(shape.vocabulary)?;
    multiply(shape.unembedding(), &hidden, &mut logits, Product::Normalised)?;
    launch(
        Kernel::Choose(shape),
        &[logits.read_on(on)?],
        &[tokens.write_on(on)?, cursor.write_on(on)?],
    )
}
