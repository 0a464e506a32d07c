//! A cudarc program on the cache: one stream uploads batches, and another adds them up.
//!
//! Each batch is dropped while its kernel may still be queued. No wait is written here.

use cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg};
use device_cache::DeviceCache;

const LEN: u32 = 1 << 20;
const BATCHES: u16 = 100;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // cudarc panics where there is no driver.
    if let Err(error) = device_cache::gpu_sys::Driver::cuda() {
        println!("this example needs a GPU: {error}");
        return Ok(());
    }
    let context = CudaContext::new(0)?;
    let add = context.load_module(include_str!("add.ptx").into())?.load_function("add")?;
    let cache = DeviceCache::from_context(&context)?;
    // SAFETY: cudarc only launches kernels on these streams, and nothing is captured.
    let (loader, compute) =
        unsafe { (cache.adopt(&context.new_stream()?)?, cache.adopt(&context.new_stream()?)?) };
    let stream = compute.cuda_stream();

    let mut total = compute.alloc_zeros::<f32>(LEN as usize)?;
    for value in 1..=BATCHES {
        let batch = loader.upload(&vec![f32::from(value); LEN as usize])?;
        let (sum, addend) = (total.on_mut(stream), batch.on(stream));
        let mut launch = stream.launch_builder(&add);
        // SAFETY: the arguments match the kernel's, and both buffers have `LEN` elements.
        unsafe {
            launch.arg(&sum).arg(&addend).arg(&LEN).launch(LaunchConfig::for_num_elems(LEN))
        }?;
    }

    let expected = f32::from((1..=BATCHES).sum::<u16>());
    if total.download()?.iter().any(|&sum| sum != expected) {
        return Err("a sum is wrong".into());
    }
    let stats = cache.stats();
    println!(
        "all {LEN} sums are {expected}; {} allocations took {} MiB and {} driver calls",
        stats.allocations,
        stats.peak_reserved_bytes >> 20,
        stats.driver_calls
    );
    Ok(())
}
