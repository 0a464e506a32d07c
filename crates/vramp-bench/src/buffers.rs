//! What typed and growable buffers cost beside their plain forms.

use std::hint::black_box;
use std::time::Instant;

use anyhow::{Result, ensure};
use cudarc::driver::{CudaContext, sys};
use device_cache::{Config, DeviceCache, Instance};

use crate::args::Args;
use crate::markdown::{Bound, print_table, print_verdicts};
use crate::output::print_line;
use crate::sampling::median;

const ROUNDS: usize = 21;
const PAIRS: usize = 200_000;
const PAGE: usize = 2 << 20;
const STEPS: usize = 128;

pub fn run(args: &Args) -> Result<()> {
    let device = args.driver()?.device(0)?;
    let cache = DeviceCache::with_config(&device, Config::new())?;
    let (instance, context) =
        (cache.new_instance()?, (!args.simulated).then(|| CudaContext::new(0)).transpose()?);
    // The cases take turns, so that a drift in the machine's speed falls on all alike.
    let (mut times, mut calls_to_regrow) = ([const { Vec::new() }; 5], 0);
    for _ in 0..ROUNDS {
        times[0].push(each_ns(PAIRS, |index| {
            Ok(_ = black_box(instance.alloc(bytes_of(index))?.ptr()))
        })?);
        times[1].push(each_ns(PAIRS, |index| typed_pair(&instance, bytes_of(index)))?);
        let mut buffer = instance.alloc_growable(STEPS * PAGE)?;
        let mut grow = |step: usize| Ok(buffer.resize((step + 1) * PAGE)?);
        let [grown, bare] = match &context {
            Some(_) => beside_bare_growth(grow, device.page_features().rdma)?,
            None => [each_ns(STEPS, &mut grow)?, f64::NAN],
        };
        times[2].push(grown);
        times[4].push(bare);
        buffer.resize(0)?;
        let before = cache.stats().driver_calls;
        times[3].push(each_ns(STEPS, |step| Ok(buffer.resize((step + 1) * PAGE)?))?);
        calls_to_regrow += cache.stats().driver_calls - before;
        drop(buffer);
        ensure!(cache.trim()? >= STEPS * PAGE, "the pages have not gone back");
    }
    let [raw, typed, grown, regrown, bare] = times.map(median);
    print_line(format!("Device: {}", device.name()));
    let cases = [
        ("Alloc + free of a buffer", raw),
        ("The same of a typed buffer", typed),
        ("Growing by 2 MiB", grown),
        ("The same into idle pages", regrown),
        ("The driver's three calls alone", bare),
    ];
    let rows = cases
        .into_iter()
        .filter(|it| it.1.is_finite())
        .map(|(case, ns)| vec![case.into(), format!("{ns:.1}")]);
    print_table("Typed and growable buffers", vec!["Case".into(), "ns".into()], rows);
    if args.simulated {
        return Ok(());
    }
    print_verdicts([
        ("A typed pair / a raw one", Bound::AtMost(2.0), Some(typed / raw)),
        ("Growing / the driver's calls alone", Bound::AtMost(1.2), Some(grown / bare)),
        ("Driver calls to grow into idle pages", Bound::AtMost(0.0), Some(calls_to_regrow as f64)),
    ])
}

fn bytes_of(index: usize) -> usize {
    black_box(4096 << (index % 4))
}

#[inline(always)]
fn typed_pair(instance: &Instance, bytes: usize) -> Result<()> {
    // SAFETY: any bytes are a valid `f32`.
    black_box(unsafe { instance.alloc_uninit::<f32>(bytes / 4) }?.len());
    Ok(())
}

#[inline(always)]
fn each_ns(count: usize, step: impl FnMut(usize) -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    (0..count).try_for_each(step)?;
    Ok(start.elapsed().as_nanos() as f64 / count as f64)
}

/// The mean ns of a step of `grow`, and of `cuMemCreate`, `cuMemMap` and `cuMemSetAccess` for one page of the
/// first device. The two take turns at each step, since the driver's speed depends on what it has just done.
///
/// With `rdma` the bare pages are open to network cards, as the cache's are.
fn beside_bare_growth(mut grow: impl FnMut(usize) -> Result<()>, rdma: bool) -> Result<[f64; 2]> {
    // SAFETY: all zeros are valid in both structs, and each page is mapped once and then given back.
    unsafe {
        let (mut properties, mut access): (sys::CUmemAllocationProp, sys::CUmemAccessDesc) =
            std::mem::zeroed();
        properties.type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        properties.location.type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
        properties.allocFlags.gpuDirectRDMACapable = rdma.into();
        access.location = properties.location;
        access.flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let (mut start, mut pages) = (0, [0; STEPS]);
        sys::cuMemAddressReserve(&mut start, STEPS * PAGE, 0, 0, 0).result()?;
        let address = |step: usize| start + (step * PAGE) as u64;
        let mut bare = |step: usize| {
            sys::cuMemCreate(&mut pages[step], PAGE, &properties, 0).result()?;
            sys::cuMemMap(address(step), PAGE, 0, pages[step], 0).result()?;
            Ok(sys::cuMemSetAccess(address(step), PAGE, &access, 1).result()?)
        };
        let (ways, mut ns): ([&mut dyn FnMut(usize) -> Result<()>; 2], _) =
            ([&mut grow, &mut bare], [0.0; 2]);
        for step in 0..STEPS {
            for way in [step % 2, 1 - step % 2] {
                ns[way] += each_ns(1, |_| ways[way](step))? / STEPS as f64;
            }
        }
        for (step, page) in pages.into_iter().enumerate() {
            sys::cuMemUnmap(address(step), PAGE).result()?;
            sys::cuMemRelease(page).result()?;
        }
        sys::cuMemAddressFree(start, STEPS * PAGE).result()?;
        Ok(ns)
    }
}
