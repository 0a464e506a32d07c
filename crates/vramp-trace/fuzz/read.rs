//! Gives the readers whatever libFuzzer comes up with.

#![no_main]

mod check;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| check::refused_or_consistent(bytes));
