//! What is left after many graphs have come and gone, or failed to come.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use anyhow::{Result, ensure};
use device_cache::{DeviceCache, Instance};
use graph_pool::GraphPool;

use super::steps::{BATCHES, HIDDEN, Step};

const ROUNDS: usize = 1000;
/// The driver takes some memory for its first graphs, and keeps it.
const WARM_UP: usize = 56;

pub struct Left {
    /// By the driver's count of free memory.
    pub bytes: usize,
    pub pools: usize,
}

pub fn measure(cache: &DeviceCache) -> Result<Left> {
    let streams = [cache.new_instance()?, cache.new_instance()?];
    let free_after = |rounds| -> Result<usize> {
        for index in 0..rounds {
            let outcome = catch_unwind(AssertUnwindSafe(|| round(cache, &streams, index)));
            let has_failed = !matches!(outcome, Ok(Ok(())));
            ensure!(has_failed == (index % 8 >= 4), "round {index} ended in {outcome:?}");
        }
        cache.device().synchronize()?;
        cache.trim()?;
        Ok(cache.device().memory_info()?.free)
    };
    let bytes = free_after(WARM_UP)?.saturating_sub(free_after(ROUNDS)?);
    Ok(Left { bytes, pools: cache.private_pools().len() })
}

/// Half of the rounds drop their graph in flight. The others fail, in four ways.
fn round(cache: &DeviceCache, [main, side]: &[Instance; 2], index: usize) -> Result<()> {
    let input = main.alloc(HIDDEN)?;
    let capture = GraphPool::new(cache)?.capture(main)?;
    capture.keep(&input)?;
    let _output = Step::Decode.run(BATCHES[index % BATCHES.len()], &input, &|bytes, _| {
        let mut tensor = main.alloc(bytes)?;
        tensor.fill(0)?;
        Ok(tensor)
    })?;
    match index % 8 {
        4 => drop(main.stream().synchronize()),
        5 => side.wait_for(main).and_then(|()| side.alloc(HIDDEN)?.fill(0))?,
        6 => drop(main.alloc(2 * cache.device().total_memory())?),
        7 => resume_unwind(Box::new(())),
        _ => {}
    }
    Ok(capture.finish()?.launch([main, side][index % 2])?)
}
