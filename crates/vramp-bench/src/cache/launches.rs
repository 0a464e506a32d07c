//! What allocating adds to real launches through cudarc.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use cudarc::driver::{CudaContext, LaunchArgs, LaunchConfig, PushKernelArg};
use device_cache::{Buffer, Config, DeviceCache};

use super::figures::Launches;
use crate::sampling::median;

const TOUCH: &str = "
.version 6.0
.target sm_50
.address_size 64
.visible .entry touch(.param .u64 word)
{
    .reg .u64 %word;
    ld.param.u64 %word, [word];
    st.global.u32 [%word], 1;
    ret;
}";
const ONE_THREAD: LaunchConfig =
    LaunchConfig { grid_dim: (1, 1, 1), block_dim: (1, 1, 1), shared_mem_bytes: 0 };
const WORDS: usize = 1024;
/// Few enough that the launch queue never fills, which would hide the host's time.
const BATCH: u32 = 200;
const ROUNDS: usize = 1001;

pub fn measure(context: &Arc<CudaContext>) -> Result<Launches> {
    let cache = DeviceCache::from_context_with_config(context, Config::new())?;
    let touch = context.load_module(TOUCH.into())?.load_function("touch")?;
    // SAFETY: cudarc only launches on it, and nothing is captured.
    let instance = unsafe { cache.adopt(&context.new_stream()?) }?;
    let stream = instance.cuda_stream();
    // SAFETY: the kernel takes one pointer, and writes the word there.
    let launch =
        |arguments: &mut LaunchArgs<'_>| Ok(unsafe { arguments.launch(ONE_THREAD) }.map(drop)?);
    let (bare, mut kept) = (instance.alloc(4 * WORDS)?, instance.alloc_zeros::<u32>(WORDS)?);

    // The four take turns, so that a drift in the machine's speed falls on all alike.
    let mut times = [const { Vec::new() }; 4];
    for _ in 0..ROUNDS {
        let mut time = |index: usize, step: &mut dyn FnMut() -> Result<()>| -> Result<()> {
            let start = Instant::now();
            (0..BATCH).try_for_each(|_| step())?;
            times[index].push(start.elapsed().as_nanos() as f64 / f64::from(BATCH));
            Ok(stream.synchronize()?)
        };
        time(0, &mut || launch(stream.launch_builder(&touch).arg(&bare.ptr())))?;
        time(1, &mut || launch(stream.launch_builder(&touch).arg(&kept.on_mut(stream))))?;
        time(2, &mut || {
            // SAFETY: any bytes are a valid `u32`.
            let mut fresh = unsafe { instance.alloc_uninit::<u32>(WORDS) }?;
            launch(stream.launch_builder(&touch).arg(&fresh.on_mut(stream)))
        })?;
        time(3, &mut || {
            // SAFETY: as above.
            let mut fresh = unsafe { stream.alloc::<u32>(WORDS) }?;
            launch(stream.launch_builder(&touch).arg(&mut fresh))
        })?;
    }
    let [bare_pointer_ns, kept_buffer_ns, fresh_buffer_ns, fresh_cudarc_slice_ns] =
        times.map(median);
    let [overlap_kept_ms, overlap_fresh_ms] = overlap(&cache)?;
    Ok(Launches {
        bare_pointer_ns,
        kept_buffer_ns,
        fresh_buffer_ns,
        fresh_cudarc_slice_ns,
        overlap_kept_ms,
        overlap_fresh_ms,
    })
}

/// Fifty steps of a fill and a 200 µs kernel on each of four streams: with a kept buffer for each
/// stream, then with a new one of another size for each step. One stream alone takes 10 ms.
fn overlap(cache: &DeviceCache) -> Result<[f64; 2]> {
    let instances = (0..4).map(|_| cache.new_instance()).collect::<Result<Vec<_>, _>>()?;
    let kept =
        instances.iter().map(|instance| instance.alloc(8 << 20)).collect::<Result<Vec<_>, _>>()?;
    let step = |buffer: &Buffer, len| {
        // SAFETY: `len` is at most the buffer's, and this is its own stream.
        unsafe { buffer.stream().fill(buffer.ptr(), len, 1) }?;
        buffer.stream().delay(Duration::from_micros(200))
    };
    let mut times = [const { Vec::new() }; 2];
    for _ in 0..21 {
        for (allocates, times) in [false, true].into_iter().zip(&mut times) {
            let start = Instant::now();
            for len in (0..50).map(|index| (2 + index % 7) << 20) {
                for (instance, kept) in instances.iter().zip(&kept) {
                    step(
                        allocates
                            .then(|| instance.alloc(len))
                            .transpose()?
                            .as_ref()
                            .unwrap_or(kept),
                        len,
                    )?;
                }
            }
            cache.device().synchronize()?;
            times.push(start.elapsed().as_secs_f64() * 1e3);
        }
    }
    Ok(times.map(median))
}
