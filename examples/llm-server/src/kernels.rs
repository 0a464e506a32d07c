//! Launching the kernels, on a GPU or as stand-ins on the simulator. This is the server's only unsafe code, beside
//! the one call of it in `decoder`.

use std::sync::Arc;

use anyhow::Result;
use bytemuck::{Pod, pod_collect_to_vec};
use cudarc::driver::{CudaContext, CudaModule, LaunchConfig, PushKernelArg};
use device_cache::{Instance, KernelArg};
use half::bf16;

use crate::math::{self, Product};
use crate::model::{HEAD, Matrix, Shape};

const THREADS: usize = 256;

/// A kernel of `kernels.cu`, with its numbers.
#[derive(Clone, Copy, Debug)]
pub enum Kernel {
    Embed(Shape),
    Multiply(Matrix, Product),
    Attend(Shape, usize),
    Choose(Shape),
}

pub enum Kernels {
    OnGpu(Arc<CudaContext>, Arc<CudaModule>),
    Simulated,
}

/// Compiles all kernels for the context's GPU.
pub fn compile(context: &Arc<CudaContext>) -> Result<Arc<CudaModule>> {
    Ok(context.load_module(cudarc::nvrtc::compile_ptx(include_str!("kernels.cu"))?)?)
}

impl Kernels {
    /// # Safety
    /// The arguments must be those that the kernel takes, and long enough for it at every launch of the graph.
    #[allow(unsafe_code)]
    pub unsafe fn launch(
        &self,
        instance: &Instance,
        kernel: Kernel,
        reads: &[&KernelArg<'_>],
        writes: &[&KernelArg<'_>],
    ) -> Result<()> {
        let Self::OnGpu(context, module) = self else {
            // SAFETY: any bytes are valid numbers.
            return Ok(unsafe {
                instance.launch_stand_in(reads, writes, move |r, w| kernel.run(r, w))
            }?);
        };
        let (name, config, numbers) = kernel.describe();
        let function = module.load_function(name)?;
        // SAFETY: the stream serves this launch alone, whose arguments are the caller's to answer for.
        unsafe {
            let mut launch = instance.as_cudarc(context)?.launch_builder(&function);
            reads.iter().chain(writes).for_each(|&it| _ = launch.arg(it));
            numbers.iter().for_each(|it| _ = launch.arg(it));
            launch.launch(config)?;
        }
        Ok(())
    }
}

impl Kernel {
    /// Its name, its grid, and its last three arguments.
    pub fn describe(self) -> (&'static str, LaunchConfig, [u32; 3]) {
        let (name, blocks, numbers) = match self {
            Self::Embed(shape) => ("embed", shape.width / THREADS, [shape.width, 0, 0]),
            Self::Multiply(it, kind) => {
                ("multiply", it.rows.div_ceil(THREADS / 32), [it.rows, it.columns, kind as usize])
            }
            Self::Attend(shape, layer) => {
                ("attend", shape.width / HEAD, [shape.width, layer, shape.layers])
            }
            Self::Choose(shape) => ("choose", 1, [shape.vocabulary, 0, 0]),
        };
        let (grid_dim, block_dim) = ((blocks as u32, 1, 1), (THREADS as u32, 1, 1));
        (
            name,
            LaunchConfig { grid_dim, block_dim, shared_mem_bytes: 0 },
            numbers.map(|it| it as u32),
        )
    }

    /// Does the same to the bytes of its arguments.
    fn run(self, reads: &[Vec<u8>], writes: &mut [Vec<u8>]) {
        let floats = |index: usize| pod_collect_to_vec::<_, f32>(&reads[index]);
        let word = |index: usize, at: usize| pod_collect_to_vec::<_, u32>(&reads[index])[at];
        let weights = || pod_collect_to_vec::<_, bf16>(&reads[0]);
        match (self, writes) {
            (Self::Embed(_), [hidden]) => {
                change(hidden, |it| math::embed(&weights(), word(1, word(2, 0) as usize), it))
            }
            (Self::Multiply(_, kind), [output]) => {
                change(output, |it| math::multiply(&weights(), &floats(1), it, kind))
            }
            (Self::Attend(shape, layer), [kv, output]) => change(kv, |kv| {
                change(output, |it| {
                    math::attend(shape, (layer, word(1, 0) as usize), &floats(0), kv, it)
                })
            }),
            (Self::Choose(_), [tokens, cursor]) => change(cursor, |cursor: &mut [u32]| {
                cursor[0] += 1;
                if cursor[0] >= cursor[1] {
                    change(tokens, |it| it[cursor[0] as usize] = math::best(&floats(0)));
                }
            }),
            _ => panic!("{self:?} has the wrong arguments"),
        }
    }
}

fn change<T: Pod>(bytes: &mut [u8], body: impl FnOnce(&mut [T])) {
    let mut elements = pod_collect_to_vec(bytes);
    body(&mut elements);
    bytes.copy_from_slice(bytemuck::cast_slice(&elements));
}
