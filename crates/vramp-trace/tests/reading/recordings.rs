//! Traces of version 2.

use vramp_trace::{Note, Reader};

use crate::{listing, messages, read};

const START: &str = "op,id,bytes,stream,pool,tag,site,name\nversion,2,,,,,,\n";

pub const RECORDING: &str = "\
op,id,bytes,stream,pool,tag,site,name
version,2,,,,,,
device,0,85899345920,,,,,NVIDIA H100
alloc,0,4096,0,,\"weights, tied\",src/model.rs:12:30,
pool,4,,,,,,kv
alloc,7,100,3,4,,,
share,0,,3,,,,
wait,3,,0,,,,
private,5,,,4,,,
begin,,,0,5,,,
alloc,1,1024,0,5,,src/model.rs:40:18,
free,1,1024,0,,,,
finish,,,0,5,,,
close,,,,5,,,
pool,6,,,,,,later
refuse,,99999,3,4,,,
trim,,,,4,,,
region,8,,,,,,weights
sleep,,,,8,,,
wake,,,,8,,,
end,,5220,,,,,
";

#[test]
fn every_kind_of_row_is_read() {
    insta::assert_snapshot!(listing(RECORDING));
    assert_eq!(listing(RECORDING.trim_end()), listing(RECORDING));
}

#[test]
fn the_device_sites_and_pool_names_are_known() {
    let mut reader = Reader::new(RECORDING.as_bytes()).unwrap();
    assert_eq!(reader.device_memory(), Some(80 << 30));
    reader.next();
    let site = reader.site().unwrap();
    assert_eq!(site.tag(), Some("weights, tied"));
    assert_eq!(site.frames()[0].to_string(), "src/model.rs:12:30");
    reader.nth(1);
    assert_eq!((reader.site(), reader.pool_name(1)), (None, Some("kv")));
}

#[test]
fn every_prefix_gives_its_whole_rows_and_says_that_it_is_one() {
    let whole = read(RECORDING).unwrap();
    for len in START.len()..RECORDING.len() - 1 {
        let prefix = &RECORDING[..len];
        let mut reader = Reader::new(prefix.as_bytes()).unwrap();
        let ops: Vec<_> = reader.by_ref().map(Result::unwrap).collect();
        assert_eq!(ops, whole[..prefix.matches('\n').count().saturating_sub(3)], "{prefix}");
        assert_eq!(reader.notes(), [Note::Unfinished]);
    }
}

#[test]
fn a_stray_quote_is_not_taken_for_the_end_of_a_killed_run() {
    let text = format!("{START}alloc,0,8,0,,\"tag\nalloc,1,8,0\nalloc,2,8");
    assert_eq!(messages([text]), "line 3: a quote is never closed");
}

#[test]
fn a_peak_that_the_rows_do_not_give_is_noted() {
    insta::assert_snapshot!(listing(format!("{START}alloc,0,8,0\nend,,9,,,,,\n")));
}

#[test]
fn a_bad_row_names_its_line_and_cause() {
    let rows = [
        "alloc,0,8,0,1",
        "pool,1 pool,1",
        "pool,1 begin,,,0,1",
        "private,1 private,2,,,1",
        "private,1 begin,,,0,1 begin,,,1,1",
        "private,1 finish,,,0,1",
        "pool,1 alloc,0,8,0,1 close,,,,1",
        "close",
        "end,,0 alloc,0,8,0",
        "launch",
    ];
    let files = rows.map(|rows| format!("{START}{}\n", rows.replace(' ', "\n")));
    insta::assert_snapshot!(messages(files.into_iter().chain([START.replace('2', "3")])));
}
