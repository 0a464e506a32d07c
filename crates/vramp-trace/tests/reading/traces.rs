//! Traces of version 1.

use crate::{gzip, listing, messages};

pub const TRACE: &str = "op,id,bytes,stream\nalloc,50,1024,7\nalloc,9,0,3\nuse,50,,3\nsync,,,3\n\
                         free,50,1024,7\nalloc,50,16,3\n";

#[test]
fn ids_and_streams_are_renumbered_without_gaps() {
    insta::assert_snapshot!(listing(TRACE));
}

#[test]
fn a_bad_row_names_its_line_and_cause() {
    let rows = [
        "grow,1,8,0",
        "wait,1,,0",
        ",2,8,0",
        "op,id,bytes,stream",
        "alloc,2,8",
        "alloc,2,-8,0",
        "alloc,2,1.2E+09,0",
        "alloc,2,\"1,2E+09\",0",
        "alloc,2,1.0245E+03,0",
        "alloc,2,1.000,0",
        "alloc,2,1,024,0",
        "alloc,2,\"8,0",
        "alloc,2,18446744073709551616,0",
        "alloc,1,8,0",
        "free,2,8,0",
        "free,1,9,0",
        "free,1,8,1",
        "use,2,,0",
        "use,1,8,0",
        "sync,1,,0",
    ];
    let files = rows.map(|row| format!("op,id,bytes,stream\r\nalloc,1,8,0\r\n\r\n{row}\r\n"));
    insta::assert_snapshot!(messages(files));
}

#[test]
fn titles_blank_lines_and_wrapped_fields_count_as_lines_whatever_their_ends() {
    let text =
        "A 5\" title,\"\n\nop,id,bytes,stream,\"a\nnote\"\n\nsync,,,0,\"a\n\nb\"\n\nfree,1,8,0\n";
    for end in ["\n", "\r\n", "\r"] {
        let message = messages([text.replace('\n', end)]);
        assert!(message.starts_with("line 10: block 1 is not live"), "{end:?}: {message}");
    }
}

#[test]
fn a_bad_file_says_what_is_wrong() {
    let files: [Vec<u8>; _] = [
        Vec::new(),
        "alloc,1,8,0\n".into(),
        vec![0; 1 << 20],
        "op,id,bytes,stream,ID\n".into(),
        "My job\nop,id,size,stream\n".into(),
        b"PK\x03\x04....".into(),
        b"\x28\xb5\x2f\xfd....".into(),
        gzip(gzip(TRACE)),
        b"(dp0\nVsegments".into(),
        TRACE.bytes().flat_map(|byte| [byte, 0]).collect(),
        "My job\nalloc,1,8,0\nop,id,bytes,stream\n".into(),
        "op,id,bytes,stream,note\nalloc,1,8,0,\"\nalloc,2,8,0,\"\n".into(),
        "op,id,bytes,stream,note\nalloc,1,1,024,0\n".into(),
        "op,id,bytes,stream,note\nalloc,1,1,500,0,\n".into(),
    ];
    insta::assert_snapshot!(messages(files));
}

#[test]
fn a_cut_off_file_is_refused() {
    let whole = gzip(TRACE);
    let files: [Vec<u8>; _] = [
        whole[..whole.len() - 4].into(),
        whole[..whole.len() / 2].into(),
        "op,id,bytes,stream\nalloc,1,10".into(),
        "op,id,bytes,stream\nall".into(),
        "op,id,stream,bytes\nalloc,1,0,10".into(),
        "op,id,bytes,stream\nalloc,1,8,12\nalloc,2,8,1".into(),
        "op,id,bytes,stream\nalloc,1,8,\"1".into(),
    ];
    insta::assert_snapshot!(messages(files));
}
