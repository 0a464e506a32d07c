//! Random programs in safe code. The simulator must find no race, and nothing may be left.

use device_cache::{Buffer, DeviceCache, Instance};
use fastrand::Rng;
use gpu_sys::sim::{self, Progress};
use graph_pool::{Capture, ErrorKind, Graph, GraphPool, Layout, Result, persistent};

use crate::helpers::*;
use crate::rig::*;
use crate::trace::Trace;

const LENS: [usize; 5] = [KIB, 300 * KIB, 3 * MIB, 10 * MIB, 33 * MIB];

struct Program {
    random: Rng,
    cache: DeviceCache,
    streams: [Instance; 4],
    pools: [GraphPool; 2],
    buffers: Vec<Buffer>,
    graphs: Vec<Graph>,
    layouts: Vec<(usize, Layout)>,
    /// With its origin.
    captures: Vec<(Capture, usize)>,
    launches: usize,
}

fn take<T>(random: &mut Rng, from: &mut Vec<T>) -> Option<T> {
    (!from.is_empty()).then(|| from.swap_remove(random.usize(..from.len())))
}

impl Program {
    fn step(&mut self) -> Result<()> {
        let Self { random, cache, streams, pools, buffers, graphs, layouts, captures, launches } =
            self;
        let (index, other, pool) =
            (random.usize(..4), &streams[random.usize(..4)], random.usize(..2));
        let (stream, len) = (&streams[index], LENS[random.usize(..LENS.len())]);
        match random.u8(..100) {
            0..18 => buffers.push(stream.alloc(len)?),
            18..20 => buffers.push(persistent(|| stream.alloc(len))?),
            20..34 => drop(take(random, buffers)),
            34..38 => take(random, buffers).map_or(Ok(()), |buffer| buffer.free_on(stream))?,
            38..68 => {
                let Some(mut buffer) = take(random, buffers) else { return Ok(()) };
                let source = random.choice(buffers.iter()).filter(|it| it.len() <= buffer.len());
                let outcome = match source {
                    Some(source) => buffer.copy_from(source),
                    None if random.u8(..8) == 0 => buffer.download(0, &mut [0]),
                    None => buffer.fill(1),
                };
                buffers.push(buffer);
                outcome?;
            }
            68..70 => {
                random.choice(buffers.iter_mut()).map_or(Ok(()), |it| it.record_use(other))?
            }
            70..74 => stream.wait_for(other)?,
            74..78 => captures.push((pools[pool].capture(stream)?, index)),
            78..84 => {
                let Some((capture, origin)) = take(random, captures) else { return Ok(()) };
                let id = |instance: &Instance| instance.stream().capture_id();
                for joined in streams.iter().filter(|it| id(it) == id(&streams[origin])) {
                    streams[origin].wait_for(joined)?;
                }
                if random.u8(..8) > 0 {
                    graphs.push(capture.finish().expect("nothing here breaks a capture"));
                }
            }
            84..94 if !graphs.is_empty() => {
                let chosen = random.usize(..graphs.len());
                graphs[chosen].launch(stream)?;
                *launches += 1;
            }
            94..96 => drop(take(random, graphs)),
            96 => layouts.push((pool, pools[pool].save_layout()?)),
            97 => {
                let Some((pool, layout)) = take(random, layouts) else { return Ok(()) };
                buffers.extend(pools[pool].restore_layout(&layout)?);
            }
            98 => pools[pool] = GraphPool::new(cache)?,
            _ => drop(cache.trim()?),
        }
        Ok(())
    }
}

#[test]
fn random_safe_programs_never_race_or_leak() {
    let (mut launches, folder) = (0, tempfile::tempdir().unwrap());
    for (seed, config) in (0..300).zip(backings().into_iter().cycle()) {
        let rig = Rig::sim_with(sim::Config::new().progress(Progress::Seeded(seed)));
        let limit = if seed % 3 == 0 { 200 * MIB } else { 64 * GIB };
        let config =
            if seed % 7 == 0 { config.record(folder.path().join("trace.csv")) } else { config };
        let (cache, streams) = rig.cache(config.limit(limit).poison(seed % 5 == 0));
        let pools = [(); 2].map(|()| GraphPool::new(&cache).unwrap());
        let (buffers, graphs, layouts, captures) = Default::default();
        let random = Rng::with_seed(seed);
        let mut program = Program {
            random,
            cache: cache.clone(),
            streams,
            pools,
            buffers,
            graphs,
            layouts,
            captures,
            launches: 0,
        };
        for step in 0..600 {
            if let Err(error) = program.step() {
                use {ErrorKind::*, graph_pool::CaptureError::Broken};
                let is_refusal = matches!(error.kind(), Capture(_) | Unordered | OutOfMemory(_));
                assert!(
                    is_refusal && error.kind() != &Capture(Broken),
                    "seed {seed}, step {step}: {error}"
                );
            }
            assert_eq!(rig.simulator().hazards(), [], "seed {seed}, step {step}");
            if step % 16 == 0 {
                cache.check_invariants().unwrap();
                cache.snapshot().unwrap().check().unwrap();
            }
        }
        if let Some(path) = cache.recording_path() {
            cache.flush_recording().unwrap();
            let in_pools = cache.snapshot().unwrap().pools.into_iter().map(|it| it.requested_bytes);
            assert_eq!(
                Trace::read(path).requested.values().sum::<u64>(),
                in_pools.sum::<u64>(),
                "seed {seed}"
            );
        }
        launches += program.launches;
        drop(program);
        assert_all_goes(&cache);
    }
    assert!(launches > 3000, "only {launches} launches were accepted");
}
