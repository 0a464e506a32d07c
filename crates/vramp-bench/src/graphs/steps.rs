//! The steps that are captured, for any allocator.

use anyhow::Result;

pub const BATCHES: [usize; 7] = [1, 2, 4, 8, 16, 32, 64];
/// The bytes of one item's input and output.
pub const HIDDEN: usize = 8 << 10;
const LAYERS: usize = 6;

/// Makes a tensor of some bytes from two others. A tensor frees itself when dropped.
pub type Operator<'a, T> = &'a dyn Fn(usize, [&T; 2]) -> Result<T>;

#[derive(Clone, Copy, Debug)]
pub enum Step {
    /// One block of 8 MiB an item.
    Scratch,
    /// The tensors of a transformer's decode step over a long context, from 8 KiB to 4 MiB an item.
    Decode,
}

impl Step {
    pub fn run<T>(self, batch: usize, input: &T, operator: Operator<'_, T>) -> Result<T> {
        let make = |bytes: usize, from: [&T; 2]| operator(batch * bytes, from);
        let last = match self {
            Self::Scratch => make(8 << 20, [input, input])?,
            Self::Decode => {
                let mut hidden = make(HIDDEN, [input, input])?;
                for _ in 0..LAYERS {
                    let attended = {
                        let query = make(3 * HIDDEN, [&hidden, input])?;
                        let scores = make(1 << 20, [&make(4 << 20, [&query, &query])?, &query])?;
                        let weights = make(1 << 20, [&scores, &scores])?;
                        drop(scores);
                        make(HIDDEN, [&make(4 << 20, [&query, &hidden])?, &weights])?
                    };
                    let (gate, up) = (
                        make(7 * HIDDEN, [&attended, input])?,
                        make(7 * HIDDEN, [&attended, &hidden])?,
                    );
                    hidden = make(HIDDEN, [&make(7 * HIDDEN, [&gate, &up])?, &attended])?;
                }
                make(501 << 10, [&hidden, &hidden])?
            }
        };
        make(HIDDEN, [&last, input])
    }
}
