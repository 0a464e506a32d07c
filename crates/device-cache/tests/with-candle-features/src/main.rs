//! Multiplies two half-precision matrices in the cache's memory.

use cudarc::cublas::sys::cublasOperation_t::CUBLAS_OP_N;
use cudarc::cublas::{CudaBlas, Gemm, GemmConfig};
use cudarc::driver::CudaContext;
use device_cache::DeviceCache;
use half::f16;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let context = CudaContext::new(0)?;
    // SAFETY: nothing is captured, or copied to the host by cudarc.
    let instance = unsafe { DeviceCache::from_context(&context)?.adopt(&context.default_stream()) }?;
    let matrix = instance.upload(&[1.0, 2.0, 3.0, 4.0].map(f16::from_f32))?;
    let mut square = instance.alloc_zeros::<f16>(4)?;
    let (transa, transb, alpha, beta) = (CUBLAS_OP_N, CUBLAS_OP_N, f16::ONE, f16::ZERO);
    let config =
        GemmConfig { transa, transb, m: 2, n: 2, k: 2, alpha, lda: 2, ldb: 2, beta, ldc: 2 };
    let blas = CudaBlas::new(instance.cuda_stream().clone())?;
    // SAFETY: all three matrices are two by two.
    unsafe { blas.gemm(config, &matrix, &matrix, &mut square) }?;
    assert_eq!(square.download()?, [7.0, 10.0, 15.0, 22.0].map(f16::from_f32));
    println!("the square is right");
    Ok(())
}
