//! Tables as editors, spreadsheets and data frames save them.

use crate::traces::TRACE;
use crate::{gzip, read, sample};

fn reads_the_same_however_saved(text: &str) {
    let each_row = |change: fn(Vec<&str>) -> String| -> String {
        text.lines().map(|line| change(line.split(',').collect()) + "\n").collect()
    };
    let utf16 = |order: fn(u16) -> [u8; 2]| -> Vec<u8> {
        format!("\u{feff}{text}").encode_utf16().flat_map(order).collect()
    };
    let variants: [Vec<u8>; _] = [
        gzip(text),
        utf16(u16::to_le_bytes),
        gzip(utf16(u16::to_be_bytes)),
        format!("\u{feff}{text}").into(),
        text.replace('\n', "\r\n").into(),
        text.replace('\n', "\r").into(),
        text.replace('\n', "\n\n,,,\n").into(),
        text.replace(',', ";").into(),
        text.replace(',', "\t").into(),
        text.replace(',', " , ").to_uppercase().into(),
        text.replace(',', "\u{a0},").into(),
        text.replace("1024", "1024.0").into(),
        text.replace(",1024,", ",1.02400E+03,").into(),
        text.trim_end().into(),
        // A title and a further column in Windows-1252, which is not valid UTF-8.
        text.lines()
            .fold(b"Caf\xe9\n".to_vec(), |all, row| [&all, row.as_bytes(), b",\xe9\n"].concat()),
        format!("My job, run 3\n\n{text}").into(),
        format!("[run 3] size,stream,action,op,id\n{text}").into(),
        each_row(|fields| format!("\"{}\"", fields.join("\",\""))).into(),
        each_row(|fields| format!("\"{}\"", fields.join("\", \""))).into(),
        each_row(|fields| fields.into_iter().rev().collect::<Vec<_>>().join(",")).into(),
        each_row(|fields| format!("\"a, b\",{},pool", fields.join(","))).into(),
        each_row(|fields| format!("{},\"a \"\"b\"\"\nc\"", fields.join(","))).into(),
    ];
    let expected = read(text).unwrap();
    for (index, variant) in variants.iter().enumerate() {
        let found = read(variant).unwrap_or_else(|error| panic!("variant {index}: {error}"));
        assert_eq!(found, expected, "variant {index}");
    }
}

#[test]
fn a_trace_reads_the_same_however_it_was_saved() {
    reads_the_same_however_saved(TRACE);
}

#[test]
fn an_rmm_log_reads_the_same_however_it_was_saved() {
    reads_the_same_however_saved(str::from_utf8(&sample("rmm_log.csv")).unwrap());
}
