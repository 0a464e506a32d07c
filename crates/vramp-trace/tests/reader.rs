//! Good traces in every dress, and the messages for bad ones.

use std::io::Write;

use proptest::prelude::*;
use vramp_trace::{Error, Op, Reader};

const TRACE: &str = "op,id,bytes,stream\nalloc,50,1024,7\nalloc,9,0,3\nuse,50,,3\nsync,,,3\n\
                     free,50,1024,7\nalloc,50,16,3\n";

fn read(bytes: impl AsRef<[u8]>) -> Result<Vec<Op>, Error> {
    Reader::new(bytes.as_ref())?.collect()
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn ids_and_streams_are_renumbered_without_gaps() {
    let ops: Vec<_> = read(TRACE).unwrap().iter().map(|op| format!("{op:?}")).collect();
    insta::assert_snapshot!(ops.join("\n"), @"
    Alloc { slot: 0, bytes: 1024, stream: 0 }
    Alloc { slot: 1, bytes: 0, stream: 1 }
    Use { slot: 0, stream: 1 }
    Sync { stream: 1 }
    Free { slot: 0, bytes: 1024, stream: 0 }
    Alloc { slot: 0, bytes: 16, stream: 1 }
    ");
}

#[test]
fn a_trace_reads_the_same_however_it_was_saved() {
    let each_row = |change: fn(Vec<&str>) -> String| -> String {
        TRACE.lines().map(|line| change(line.split(',').collect()) + "\n").collect()
    };
    let utf16 = format!("\u{feff}{TRACE}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let variants: [Vec<u8>; _] = [
        gzip(TRACE),
        utf16,
        format!("\u{feff}{TRACE}").into(),
        TRACE.replace('\n', "\r\n").into(),
        TRACE.replace('\n', "\r").into(),
        TRACE.replace('\n', "\n\n,,,\n").into(),
        TRACE.replace(',', ";").into(),
        TRACE.replace(',', "\t").into(),
        TRACE.replace(',', " , ").to_uppercase().into(),
        TRACE.replace("1024", "1024.0").into(),
        TRACE.trim_end().into(),
        format!("My job, run 3\n\n{TRACE}").into(),
        each_row(|fields| format!("\"{}\"", fields.join("\",\""))).into(),
        each_row(|fields| [fields[3], "\"a, b\"", fields[2], fields[0], fields[1]].join(","))
            .into(),
    ];
    for (index, variant) in variants.iter().enumerate() {
        assert_eq!(read(variant).unwrap(), read(TRACE).unwrap(), "variant {index}");
    }
}

#[test]
fn a_bad_row_names_its_line_and_cause() {
    let rows = [
        "grow,1,8,0",
        "alloc,2,8",
        "alloc,2,-8,0",
        "alloc,2,1.2E+09,0",
        "alloc,2,1.000,0",
        "alloc,2,1,024,0",
        "alloc,2,18446744073709551616,0",
        "alloc,1,8,0",
        "free,2,8,0",
        "free,1,9,0",
        "free,1,8,1",
        "use,2,,0",
        "use,1,8,0",
        "sync,1,,0",
        &"x".repeat(100_000),
    ];
    let message = |row| read(format!("op,id,bytes,stream\r\nalloc,1,8,0\r\n\r\n{row}\r\n"));
    insta::assert_snapshot!(rows.map(|row| message(row).unwrap_err().to_string()).join("\n"));
}

#[test]
fn a_bad_file_says_what_is_wrong() {
    let streams: String = (0..5000).map(|stream| format!("sync,,,{stream}\n")).collect();
    let whole = gzip(TRACE);
    let files: [Vec<u8>; _] = [
        Vec::new(),
        "alloc,1,8,0\n".into(),
        vec![0; 1 << 20],
        "op,id,bytes,stream,ID\n".into(),
        format!("op,id,bytes,stream\n{streams}").into(),
        whole[..whole.len() - 4].into(),
    ];
    insta::assert_snapshot!(files.map(|file| read(file).unwrap_err().to_string()).join("\n"));
}

proptest! {
    #[test]
    fn any_rows_give_operations_or_an_error_on_a_line_that_exists(
        rows in prop::collection::vec("(alloc|free|use|sync|)(,(\"|[0-2]|\\.0| |é|)){0,5}", 0..12),
    ) {
        match read(format!("op,id,bytes,stream\n{}", rows.join("\n"))) {
            Ok(ops) => prop_assert!(ops.len() <= rows.len()),
            Err(error) => prop_assert!((2..=rows.len() as u64 + 1).contains(&error.line().unwrap())),
        }
    }
}
