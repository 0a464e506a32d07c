//! The heap against a model that tracks every address.

use proptest::prelude::*;
use vramp_placement::{Block, Extent, Heap, Search};

fn heap_of(extents: &[(u64, u64, u64)]) -> Heap {
    let mut heap = Heap::new();
    for &(start, len, region) in extents {
        heap.attach(Extent { start, len, stamp: 0, region });
    }
    heap
}

#[test]
fn an_exact_fit_is_preferred_to_a_longer_range() {
    let mut heap = heap_of(&[(0, 10_001, 0), (20_000, 10_100, 0), (40_000, 50_000, 0)]);
    assert_eq!(heap.alloc(10_001).unwrap().start, 0);
    assert_eq!(heap.alloc(10_001).unwrap().start, 20_000);
}

#[test]
fn adjacent_extents_merge_only_within_a_region() {
    assert!(heap_of(&[(0, 100, 1), (100, 100, 2)]).alloc(101).is_none());
    assert!(heap_of(&[(100, 100, 1), (0, 100, 1)]).alloc(200).is_some());
}

#[test]
fn the_end_that_no_block_reached_stays_unstamped() {
    let mut heap = heap_of(&[(0, 1000, 0)]);
    let blocks = [100, 200].map(|len| heap.alloc(len).unwrap());
    blocks.iter().for_each(|block| heap.free(block.id, 5));
    let range = heap.free_ranges(0).next().unwrap();
    assert_eq!((range.up_to(4), range.up_to(5)), (Some(300..1000), Some(0..1000)));
}

#[test]
fn extreme_lengths_find_nothing() {
    let mut heap = heap_of(&[(0, 100, 0)]);
    assert_eq!(heap.alloc(0), None);
    assert_eq!(heap.alloc(u64::MAX), None);
}

#[test]
#[should_panic(expected = "bad block")]
fn a_double_free_panics() {
    let mut heap = heap_of(&[(0, 100, 0)]);
    let block = heap.alloc(10).unwrap();
    heap.free(block.id, 0);
    heap.free(block.id, 0);
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Cell {
    Free { stamp: u64 },
    Used,
    Outside,
}

const SPACE: u64 = 2048;

proptest! {
    #[test]
    fn blocks_never_overlap_and_no_stamp_is_forgotten(
        steps in prop::collection::vec((0..7u8, 1..300u64, any::<prop::sample::Index>()), 1..200),
    ) {
        let mut heap = heap_of(&[(0, SPACE, 0)]);
        let mut cells = vec![Cell::Free { stamp: 0 }; SPACE as usize];
        let (mut live, mut outside): (Vec<(Block, u64)>, Vec<Extent>) = Default::default();
        let span = |start: u64, len: u64| start as usize..(start + len) as usize;
        for (kind, number, pick) in steps {
            match kind {
                0..=2 => {
                    let align = if kind == 2 { 64 } else { 1 };
                    let search_len = number + align - 1;
                    let longest = cells.split(|cell| !matches!(cell, Cell::Free { .. }))
                        .map(|run| run.len() as u64).max().unwrap();
                    let found = match kind {
                        0 => heap.alloc(number),
                        _ => heap.alloc_aligned(number, align, search_len, Search::Full),
                    };
                    let Some(block) = found else {
                        let overlooked = if kind == 0 { number / 32 } else { 0 };
                        prop_assert!(longest < search_len + overlooked);
                        continue;
                    };
                    prop_assert_eq!(block.start % align, 0);
                    for cell in &mut cells[span(block.start, number)] {
                        prop_assert!(matches!(cell, Cell::Free { .. }), "overlap");
                        *cell = Cell::Used;
                    }
                    live.push((block, number));
                }
                3 | 4 if !live.is_empty() => {
                    let (block, len) = live.swap_remove(pick.index(live.len()));
                    heap.free(block.id, number);
                    cells[span(block.start, len)].fill(Cell::Free { stamp: number });
                }
                5 if !live.is_empty() => {
                    let (block, len) = live.swap_remove(pick.index(live.len()));
                    outside.push(heap.detach(block.id));
                    cells[span(block.start, len)].fill(Cell::Outside);
                }
                6 if !outside.is_empty() => {
                    let extent = outside.swap_remove(pick.index(outside.len()));
                    heap.attach(Extent { stamp: number, ..extent });
                    cells[span(extent.start, extent.len)].fill(Cell::Free { stamp: number });
                }
                _ => {}
            }
            heap.check().unwrap();
            let free = cells.iter().filter(|cell| matches!(cell, Cell::Free { .. })).count();
            prop_assert_eq!(heap.free_len(), free as u64);
            for range in heap.free_ranges(0) {
                let covered = |cell: &Cell| matches!(*cell, Cell::Free { stamp } if stamp <= range.stamp);
                prop_assert!(cells[span(range.start, range.len)].iter().all(covered));
                if let Some(end) = range.up_to(0) {
                    let unstamped = &cells[end.start as usize..end.end as usize];
                    prop_assert!(unstamped.iter().all(|&cell| cell == Cell::Free { stamp: 0 }), "stamped");
                }
            }
        }
    }
}
