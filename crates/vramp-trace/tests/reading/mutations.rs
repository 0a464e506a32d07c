//! Damaged files give operations that add up, or an error. `fuzz/` goes deeper with the same check.

#[path = "../../fuzz/check.rs"]
mod check;

use std::sync::LazyLock;

use proptest::prelude::*;
use proptest::sample::Index;
use vramp_trace::Place;

use crate::{pytorch, read, recordings, sample, traces};

static SEEDS: LazyLock<[Vec<u8>; 6]> = LazyLock::new(|| {
    [
        sample("graph_and_oom.pickle"),
        sample("no_history.pickle"),
        sample("rmm_log.csv"),
        pytorch::expandable().into(),
        recordings::RECORDING.into(),
        traces::TRACE.into(),
    ]
});

proptest! {
    #![proptest_config(ProptestConfig::with_cases(3000))]

    #[test]
    fn a_damaged_file_is_refused_or_consistent(
        seed: Index,
        changes in prop::collection::vec((0..4, any::<Index>(), any::<Index>(), any::<u8>()), 1..4),
    ) {
        let mut bytes = seed.get(&*SEEDS).clone();
        for (kind, at, from, byte) in changes {
            let (at, from) = (at.index(bytes.len()), from.index(bytes.len()));
            let piece = bytes[from..bytes.len().min(from + usize::from(byte))].to_vec();
            match kind {
                0 => bytes[at] = byte,
                1 => bytes[at] = bytes[from],
                2 => drop(bytes.splice(at..at, piece)),
                _ => drop(bytes.drain(at + 1..bytes.len().min(at + 1 + piece.len()))),
            }
        }
        check::refused_or_consistent(&bytes);
    }
}

proptest! {
    #[test]
    fn any_rows_give_operations_or_an_error_on_a_line_that_exists(
        rows in prop::collection::vec("(alloc|free|use|sync|)(,(\"|[0-2]|\\.0| |é|)){0,5}", 0..12),
    ) {
        match read(format!("op,id,bytes,stream\n{}", rows.join("\n"))) {
            Ok(ops) => prop_assert!(ops.len() <= rows.len()),
            Err(error) => {
                let lines = 2..=rows.len() as u64 + 1;
                prop_assert!(matches!(error.place(), Some(Place::Line(it)) if lines.contains(&it)));
            }
        }
    }
}
