//! The process's mappings, without those that the C library keeps for reuse.
//!
//! It adds a stack or an arena whenever more threads overlap than ever before. In a short run that
//! can look like steady growth.

use std::ops::Range;

const ARENA: usize = 64 << 20;
/// A thread's stack follows a guard of at most this length.
const GUARD: usize = 64 << 10;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// Private and anonymous, with no access.
    Reserved,
    /// The same, readable and writable.
    Anonymous,
    Other,
}

/// The lengths of the mappings in the text of `/proc/self/maps`.
pub(super) fn lens(maps: &str) -> Vec<usize> {
    let mappings: Vec<_> =
        maps.lines().filter(|line| !line.ends_with("[heap]")).filter_map(parse).collect();
    let (mut rest, mut lens) = (&mappings[..], Vec::new());
    while let [(low, kind), later @ ..] = rest {
        let is_pair = |(high, next): &(Range<usize>, Kind)| {
            let is_stack =
                (*kind, *next) == (Kind::Reserved, Kind::Anonymous) && low.len() <= GUARD;
            let is_arena = (*kind, *next) == (Kind::Anonymous, Kind::Reserved)
                && high.end - low.start == ARENA;
            low.end == high.start && (is_stack || is_arena && low.start.is_multiple_of(ARENA))
        };
        rest = match later {
            [next, beyond @ ..] if is_pair(next) => beyond,
            _ => {
                lens.push(low.len());
                later
            }
        };
    }
    lens
}

fn parse(line: &str) -> Option<(Range<usize>, Kind)> {
    let fields: Vec<_> = line.split_whitespace().collect();
    let address = |text| usize::from_str_radix(text, 16).ok();
    let (start, end) = fields.first()?.split_once('-')?;
    let kind = match fields[1..] {
        ["---p", _, _, "0"] => Kind::Reserved,
        ["rw-p", _, _, "0"] => Kind::Anonymous,
        _ => Kind::Other,
    };
    Some((address(start)?..address(end)?, kind))
}

#[test]
fn the_heap_arenas_and_stacks_do_not_count() {
    let maps = "\
1000-3000 r-xp 00000000 fe:00 7 /usr/bin/a program
3000-4000 rw-p 00000000 00:00 0 [heap]
4000000-4021000 rw-p 00000000 00:00 0
4021000-8000000 ---p 00000000 00:00 0
9000000-9001000 ---p 00000000 00:00 0
9001000-9201000 rw-p 00000000 00:00 0
a000000-a100000 rw-p 00000000 00:00 0
a100000-a300000 ---p 00000000 00:00 0";
    assert_eq!(lens(maps), [0x2000, 0x10_0000, 0x20_0000]);
}
