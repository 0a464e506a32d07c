//! The same server on cudarc alone, for the benchmark.
//!
//! A graph needs fixed addresses, so each slot has the KV cache of a whole context. It neither evicts nor sleeps.
#![allow(unsafe_code)]

use std::os::unix::fs::FileExt;
use std::process::Command;
use std::sync::Arc;

use anyhow::{Result, ensure};
use clap::Parser;
use cudarc::driver::sys::{self, CUdeviceptr, CUipcMemHandle};
use cudarc::driver::{
    CudaContext, CudaGraph, CudaModule, CudaSlice, CudaStream, DevicePtr, PushKernelArg, result,
};
use llm_server::kernels::{self, Kernel};
use llm_server::math::Product;
use llm_server::model::{HEADER_BYTES, Matrix, Shape};
use llm_server::protocol::Settings;
use llm_server::server::{Decode, Job, Server, Tokens};

const CHUNK: usize = 16 << 20;

#[derive(Parser)]
struct Args {
    #[command(flatten)]
    settings: Settings,
    /// Be the worker, which opens the weights by the bytes of this IPC handle
    #[arg(long, hide = true)]
    handle: Option<String>,
}

struct Decoder {
    graph: CudaGraph,
    stream: Arc<CudaStream>,
    tokens: CudaSlice<u32>,
    cursor: CudaSlice<u32>,
    _others: [CudaSlice<u8>; 6],
}

// SAFETY: a graph may be used by one thread at a time, as `&mut` ensures.
unsafe impl Send for Decoder {}

#[tokio::main]
async fn main() -> Result<()> {
    let (Args { settings, handle }, context) = (Args::parse(), CudaContext::new(0)?);
    let (shape, file) = Shape::open(&settings.model)?;
    // SAFETY: each slice is used on one stream.
    unsafe { context.disable_event_tracking() };
    let Some(handle) = handle else { return share_weights(&context, shape, &file) };
    let bytes: Vec<_> = serde_json::from_str(&handle)?;
    let (handle, mut weights) = (CUipcMemHandle { reserved: bytes[..].try_into()? }, 0);
    // SAFETY: the first process keeps the weights until this one has ended.
    unsafe { sys::cuIpcOpenMemHandle_v2(&mut weights, handle, 1) }.result()?;
    let (module, tokens) = (kernels::compile(&context)?, settings.context as usize);
    let decoders = (0..settings.slots)
        .map(|_| Decoder::new(context.new_stream()?, &module, (shape, weights), tokens));
    Server::new(decoders.collect::<Result<_>>()?, settings, shape.vocabulary)
        .run(Default::default)
        .await
}

/// Reads into one pinned chunk while another is copied.
fn share_weights(context: &Arc<CudaContext>, shape: Shape, file: &std::fs::File) -> Result<()> {
    let (stream, len, mut handle) =
        (context.new_stream()?, 2 * shape.weights(), CUipcMemHandle { reserved: [0; 64] });
    // SAFETY: each copy lies within the allocation, and a chunk waits for its last copy before it is read into.
    unsafe {
        let (weights, mut chunks) = (
            result::malloc_sync(len)?,
            [context.alloc_pinned::<u8>(CHUNK)?, context.alloc_pinned(CHUNK)?],
        );
        for (count, at) in (0..len).step_by(CHUNK).enumerate() {
            let chunk = &mut chunks[count % 2].as_mut_slice()?[..CHUNK.min(len - at)];
            file.read_exact_at(chunk, HEADER_BYTES + at as u64)?;
            stream.synchronize()?;
            result::memcpy_htod_async(weights + at as u64, chunk, stream.cu_stream())?;
        }
        stream.synchronize()?;
        sys::cuIpcGetMemHandle(&mut handle, weights).result()?;
    }
    let mut worker = Command::new(std::env::current_exe()?);
    worker
        .args(std::env::args_os().skip(1))
        .args(["--handle", &serde_json::to_string(&handle.reserved[..])?]);
    ensure!(worker.status()?.success(), "the worker has failed");
    Ok(())
}

impl Decoder {
    fn new(
        stream: Arc<CudaStream>,
        module: &Arc<CudaModule>,
        (shape, weights): (Shape, CUdeviceptr),
        context: usize,
    ) -> Result<Self> {
        let (tokens, cursor, width) =
            (stream.alloc_zeros(context)?, stream.alloc_zeros(2)?, shape.width);
        let words = [
            width,
            3 * width,
            width,
            4 * width,
            shape.vocabulary,
            context * shape.kv_per_token() / 2,
        ];
        let others = words
            .into_iter()
            .map(|it| stream.alloc_zeros::<u8>(4 * it))
            .collect::<Result<Vec<_>, _>>()?;
        let others: [_; 6] = others.try_into().expect("there are six");
        let [hidden, qkv, attended, wide, logits, kv] =
            others.each_ref().map(|it| it.device_ptr(&stream).0);
        let [at_tokens, at_cursor] =
            [&tokens, &cursor].map(|it: &CudaSlice<u32>| it.device_ptr(&stream).0);
        let launch = |kernel: Kernel, pointers: &[CUdeviceptr]| -> Result<()> {
            let (name, config, numbers) = kernel.describe();
            let function = module.load_function(name)?;
            let mut launch = stream.launch_builder(&function);
            pointers.iter().for_each(|it| _ = launch.arg(it));
            numbers.iter().for_each(|it| _ = launch.arg(it));
            // SAFETY: each slice is as long as its kernel needs, and outlives the graph.
            Ok(unsafe { launch.launch(config) }.map(drop)?)
        };
        let multiply = |matrix: Matrix, input, output, kind| {
            launch(
                Kernel::Multiply(matrix, kind),
                &[weights + 2 * matrix.start as u64, input, output],
            )
        };

        stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        launch(Kernel::Embed(shape), &[weights, at_tokens, at_cursor, hidden])?;
        for layer in 0..shape.layers {
            let [for_qkv, output, up, down] = shape.layer(layer);
            multiply(for_qkv, hidden, qkv, Product::Normalised)?;
            launch(Kernel::Attend(shape, layer), &[qkv, at_cursor, kv, attended])?;
            multiply(output, attended, hidden, Product::Added)?;
            multiply(up, hidden, wide, Product::Rectified)?;
            multiply(down, wide, hidden, Product::Added)?;
        }
        multiply(shape.unembedding(), hidden, logits, Product::Normalised)?;
        launch(Kernel::Choose(shape), &[logits, at_tokens, at_cursor])?;
        let graph = stream.end_capture(
            sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH,
        )?;
        Ok(Self { graph: graph.expect("it has work"), stream, tokens, cursor, _others: others })
    }
}

impl Decode for Decoder {
    fn start(&mut self, job: &Job) -> Result<Tokens> {
        self.stream.memcpy_htod(&job.prompt, &mut self.tokens)?;
        self.stream.memcpy_htod(&[job.cached as u32, job.prompt.len() as u32], &mut self.cursor)?;
        (job.cached + 1..job.total).try_for_each(|_| self.graph.launch())?;
        self.stream.synchronize()?;
        let tokens = self.stream.clone_dtoh(&self.tokens.slice(..job.total))?;
        Ok(Box::pin(async { Ok(tokens) }))
    }

    fn evict(&mut self) -> bool {
        false
    }

    fn sleep(&mut self) -> Result<()> {
        Ok(())
    }

    fn is_out_of_memory(_: &anyhow::Error) -> bool {
        false
    }
}
