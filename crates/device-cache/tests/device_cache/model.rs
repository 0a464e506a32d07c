//! Random programs on a GPU that finishes work at random, with the invariants checked at each step.

use device_cache::{Buffer, DeviceCache, Error, ErrorKind, Instance, Reuse, Strategy};
use gpu_sys::sim::{self, Progress};
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::strategy::Strategy as _;

use crate::rig::*;

const STREAMS: usize = 3;

#[derive(Clone, Debug)]
enum Step {
    Alloc { stream: usize, len: usize, align: usize },
    Free(Index),
    ReadElsewhere(Index, usize),
    FreeOn(Index, usize),
    WaitFor(usize, usize),
    Synchronize(usize),
    ReplaceStream(usize),
    Trim,
}

fn step() -> impl proptest::strategy::Strategy<Value = Step> {
    let len = prop_oneof![0..2 * KIB, 1..=MIB, MIB..24 * MIB, MIB..90 * MIB];
    let align = prop_oneof![9 => Just(256), 1 => (9..24).prop_map(|bits| 1_usize << bits)];
    prop_oneof![
        20 => (0..STREAMS, len, align).prop_map(|(stream, len, align)| Step::Alloc { stream, len, align }),
        16 => any::<Index>().prop_map(Step::Free),
        5 => (any::<Index>(), 0..STREAMS).prop_map(|(block, stream)| Step::ReadElsewhere(block, stream)),
        3 => (any::<Index>(), 0..STREAMS).prop_map(|(block, stream)| Step::FreeOn(block, stream)),
        3 => (0..STREAMS, 0..STREAMS).prop_map(|(later, earlier)| Step::WaitFor(later, earlier)),
        2 => (0..STREAMS).prop_map(Step::Synchronize),
        1 => (0..STREAMS).prop_map(Step::ReplaceStream),
        1 => Just(Step::Trim),
    ]
}

/// Each buffer is filled with a word of its own. Every read counts the words that differ.
struct Program {
    cache: DeviceCache,
    instances: [Instance; STREAMS],
    live: Vec<(Buffer, u32)>,
    counters: gpu_sys::PlainMemory,
    reads: u64,
}

impl Program {
    fn read(&mut self, block: usize, stream: &gpu_sys::Stream) {
        let ((buffer, word), counter) = (&self.live[block], self.counters.ptr() + 8 * self.reads);
        unsafe { stream.count_unequal_words(buffer.ptr(), buffer.capacity() / 4, *word, counter) }
            .unwrap();
        self.reads += 1;
    }

    fn remove(&mut self, block: usize) -> Buffer {
        self.read(block, &self.live[block].0.stream().clone());
        self.live.swap_remove(block).0
    }

    fn check_snapshot(&self) {
        let (snapshot, stats) = (self.cache.snapshot().unwrap(), self.cache.stats());
        snapshot.check().unwrap();
        let pool = &snapshot.pools[0];
        assert_eq!(pool.requested_bytes, stats.requested_bytes as u64);
        assert_eq!(pool.reserved_bytes, stats.reserved_bytes as u64);
        assert_eq!(pool.live_bytes(), stats.allocated_bytes as u64);
        let mut live: Vec<_> =
            self.live.iter().map(|it| &it.0).filter(|it| !it.is_empty()).collect();
        live.sort_by_key(|buffer| buffer.ptr());
        assert_eq!(pool.blocks.len(), live.len());
        for (block, buffer) in pool.blocks.iter().zip(live) {
            let handle = Some(buffer.stream().as_raw().as_ptr() as u64);
            assert_eq!((block.ptr, snapshot.streams[block.stream].handle), (buffer.ptr(), handle));
            assert!(block.requested_bytes.is_none_or(|len| len == buffer.len() as u64));
        }
    }

    fn take(&mut self, step: Step, word: u32) {
        match step {
            Step::Alloc { stream, len, align } => {
                match self.instances[stream].alloc_aligned(len, align).map_err(Error::into_kind) {
                    Ok(buffer) => {
                        assert_eq!(buffer.ptr() % align as u64, 0);
                        unsafe {
                            buffer.stream().fill_words(buffer.ptr(), buffer.capacity() / 4, word)
                        }
                        .unwrap();
                        self.live.push((buffer, word));
                    }
                    Err(ErrorKind::OutOfMemory(report)) => {
                        // Nothing is refused without a limit, on an empty cache, or while waiting could still help.
                        let limit = report.limit.unwrap();
                        assert!(report.live > 0, "{report}");
                        assert!(report.pending == 0 || report.live + len > limit, "{report}");
                    }
                    Err(error) => panic!("{error}"),
                }
            }
            Step::Free(_) | Step::FreeOn(..) | Step::ReadElsewhere(..) if self.live.is_empty() => {}
            Step::Free(block) => drop(self.remove(block.index(self.live.len()))),
            Step::FreeOn(block, stream) => {
                self.remove(block.index(self.live.len())).free_on(&self.instances[stream]).unwrap();
            }
            Step::WaitFor(later, earlier) => {
                self.instances[later].wait_for(&self.instances[earlier]).unwrap()
            }
            Step::ReadElsewhere(block, stream) => {
                let (block, reader) =
                    (block.index(self.live.len()), self.instances[stream].clone());
                reader.stream().wait_stream(self.live[block].0.stream()).unwrap();
                self.live[block].0.record_use(&reader).unwrap();
                self.read(block, reader.stream());
                if word.is_multiple_of(2) {
                    self.live[block].0.record_last_use(&reader).unwrap();
                }
            }
            Step::Synchronize(stream) => self.instances[stream].stream().synchronize().unwrap(),
            Step::ReplaceStream(stream) => {
                self.instances[stream] = self.cache.new_instance().unwrap()
            }
            Step::Trim => drop(self.cache.trim().unwrap()),
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(ProptestConfig::default().cases.max(1000)))]
    #[test]
    fn any_program_keeps_the_invariants_and_its_bytes(
        steps in prop::collection::vec(step(), 1..300),
        progress in prop_oneof![Just(Progress::Manual), Just(Progress::Lag(0)), any::<u64>().prop_map(Progress::Seeded)],
        strategy in prop_oneof![Just(Strategy::Paged), prop::sample::select(&STRATEGIES[..])],
        reuse in prop::sample::select(&[Reuse::Finished, Reuse::Wait, Reuse::Never][..]),
        poison in prop::bool::weighted(0.2),
        track in prop::bool::weighted(0.2),
        limit in prop_oneof![Just(128 * MIB), Just(400 * MIB), Just(usize::MAX)],
    ) {
        let rig = Rig::sim_with(sim::Config::new().progress(progress));
        let config = limited(limit).strategy(strategy).reuse(reuse).poison(poison).track(track).exact_peaks(true);
        let (cache, instances) = rig.cache(config);
        let counters = rig.device.alloc(8 * 600).unwrap();
        let mut program = Program { cache, instances, live: Vec::new(), counters, reads: 0 };
        let mut peak = 0;
        for (step, word) in steps.into_iter().zip(1..) {
            program.take(step, word);
            program.cache.check_invariants().unwrap();
            if word % 16 == 0 {
                program.check_snapshot();
            }
            let (stats, ledger) = (program.cache.stats(), rig.simulator().ledger());
            let requested = program.live.iter().map(|(buffer, _)| buffer.len()).sum();
            peak = peak.max(requested);
            prop_assert_eq!((stats.requested_bytes, stats.peak_requested_bytes), (requested, peak));
            prop_assert_eq!(stats.driver_allocations, ledger.pages + ledger.plain_allocations - 1 + ledger.pool_allocations);
            prop_assert!(stats.peak_reserved_bytes <= limit);
        }
        (0..program.live.len()).rev().for_each(|block| drop(program.remove(block)));
        program.cache.trim().unwrap();
        prop_assert_eq!(program.cache.stats().reserved_bytes, 0);

        rig.device.synchronize().unwrap();
        let mut wrong = vec![0; program.counters.size()];
        unsafe { program.instances[0].stream().download(program.counters.ptr(), &mut wrong) }.unwrap();
        prop_assert!(wrong.iter().all(|&byte| byte == 0), "a buffer was overwritten");
    }
}
