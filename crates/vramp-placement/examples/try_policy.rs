//! Runs the placement policy on traces, with no device: `try_policy TRACE...`
//!
//! All streams and pools of a trace count as one. Change the policy, and compare the figures.

use std::collections::HashMap;
use std::error::Error;

use vramp_placement::Model;
use vramp_trace::{Op, Reader};

const CAPACITY: u64 = 80 << 30;

fn main() -> Result<(), Box<dyn Error>> {
    for path in std::env::args().skip(1) {
        let (mut model, mut live) = (Model::new(CAPACITY), HashMap::new());
        let (mut requested, mut peak) = (0, 0);
        for op in Reader::open(&path)? {
            match op? {
                Op::Alloc { slot, bytes: bytes @ 1.., .. } => {
                    live.insert(
                        slot,
                        model.alloc(bytes as usize).ok_or("it does not fit in 80 GiB")?,
                    );
                    requested += bytes;
                    peak = requested.max(peak);
                }
                Op::Free { slot, bytes, .. } if let Some(block) = live.remove(&slot) => {
                    model.free(block);
                    requested -= bytes;
                }
                _ => {}
            }
        }
        let (map, ratio) = (model.map(), model.map().peak_reserved as f64 / peak as f64);
        let (pages, moved) = (map.count(), map.aliases.pages_moved);
        println!(
            "{path}: reserved / requested {ratio:.3}, {pages} pages, {moved} mapped in aliases"
        );
    }
    Ok(())
}
