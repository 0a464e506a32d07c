//! Logs of RMM.

use vramp_trace::{Format, Op, Reader};

use crate::{listing, messages, peak, sample};

fn log(rows: &str) -> String {
    let rows: String = rows.split_inclusive('\n').map(|row| format!("1,09:00:00,{row}")).collect();
    format!("Thread,Time,Action,Pointer,Size,Stream\n{rows}")
}

#[test]
fn the_sample_has_its_known_peak_two_streams_and_a_refusal() {
    let bytes = sample("rmm_log.csv");
    let mut reader = Reader::new(&bytes[..]).unwrap();
    let ops: Vec<_> = reader.by_ref().map(Result::unwrap).collect();
    assert_eq!((reader.format(), peak(&ops)), (Format::Rmm, 24_320_971));
    assert_eq!(reader.stream_ids(), [0x556d_b465_7ac0, 0]);
    assert_eq!(ops.iter().filter(|op| matches!(op, Op::Refused { .. })).count(), 1);
}

#[test]
fn empty_blocks_are_skipped_and_a_free_may_be_on_another_stream() {
    insta::assert_snapshot!(listing(log(
        "allocate,(nil),0,0\nallocate,0x0,0,0\nfree,0x0,0,0\nallocate,0x7f00,8,0x0\n\
         free,0x7f00,8,0x55a0\nallocate failure,(nil),99,0\n"
    )));
}

#[test]
fn a_bad_row_names_its_line_and_cause() {
    let rows = [
        "free,0x7f0000000100,8,0x55a0\n",
        "free,0x7f0000000000,9,0x55a0\n",
        "allocate,0x7f0000000000,8,0\n",
        "allocate,0x7f0000000100,1.2E+09,0\n",
        "allocate,1.39638E+14,8,0\n",
        "allocate,7f0000000100,8,0\n",
        "reallocate,0x7f0000000100,8,0\n",
        "allocate,0x7f0000000100,8,0x55",
        "allocate,0x7f00",
    ];
    let files = rows.map(|row| log(&format!("allocate,0x7f0000000000,8,0x55a0\n{row}")));
    insta::assert_snapshot!(messages(files));
}
