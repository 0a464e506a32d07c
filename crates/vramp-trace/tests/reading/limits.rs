//! Small files that would take much time or memory if they were believed.

use crate::{gzip, messages};

const HEADER: &str = "op,id,bytes,stream\n";

#[test]
fn a_table_beyond_a_limit_is_refused() {
    let rows = |row: fn(u32) -> String| (1..5000).map(row).collect::<String>();
    let files = [
        "x".repeat(100_000),
        "\n".repeat(3 << 20),
        "alloc,0,18446744073709551615,0\nalloc,1,1,0\n".into(),
        rows(|stream| format!("sync,,,{stream}\n")),
        format!("version,2\n{}", rows(|pool| format!("pool,{pool}\n"))),
    ];
    let padding = gzip(format!("{}\n", " ".repeat(60_000)).repeat(16)).repeat(4096);
    let files = files.map(|rows| format!("{HEADER}{rows}").into_bytes());
    insta::assert_snapshot!(messages(files.into_iter().chain([[gzip(HEADER), padding].concat()])));
}

#[test]
fn a_snapshot_beyond_a_limit_is_refused() {
    let pickle = |parts: &[&[u8]]| [b"\x80\x04", &parts.concat()[..], b"."].concat();
    // Each list holds the one before it twice, so there would be 2^100 leaves.
    let doubling: Vec<_> = (0..100).flat_map(|it| [b'h', it, b'h', it, 0x86, 0x94]).collect();
    // One segment with many blocks, many times over.
    let block = b"}(\x8c\x04sizeK\0\x8c\x05state\x8c\x08inactiveu\x94";
    let segment = b"}(\x8c\x07addressK\0\x8c\x0atotal_sizeK\0\x8c\x06blocks](";
    let (blocks, segments) = (b"h\0".repeat(10_000), b"h\x01".repeat(10_000));
    // Members of a gzip file follow each other, so this is 4 GiB of spaces.
    let bomb = [gzip("{\"segments\":"), gzip(vec![b' '; 1 << 20]).repeat(4096)].concat();
    let files = [
        pickle(&[&b"(".repeat(100_000)]),
        pickle(&[&b"]".repeat(100_000), &b"a".repeat(99_999)]),
        pickle(&[b"]\x94", &doubling]),
        pickle(&[b"]\x94", &b"h\0a".repeat(100)]),
        pickle(&[b"](", segment, block, &blocks, b"eu\x94", &segments, b"e"]),
        pickle(&[b"X\xff\xff\xff\xff"]),
        b"[".repeat(100_000),
        bomb,
    ];
    insta::assert_snapshot!(messages(files));
}
