//! What the programs share. Each prints checksums on stdout, the same in every run on one kind of
//! GPU, and the time of its main loop on stderr.

use std::time::Instant;

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// A fixed sequence of numbers that look random.
#[derive(Debug)]
pub struct Numbers(u64);

impl Numbers {
    pub fn new(seed: u64) -> Self {
        Self(seed)
    }

    pub fn word(&mut self) -> u32 {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 32) as u32
    }

    pub fn below(&mut self, limit: usize) -> usize {
        ((u64::from(self.word()) * limit as u64) >> 32) as usize
    }
}

/// Adds words to a checksum. A change to any one of them changes the result.
pub fn checksum(so_far: u64, words: impl IntoIterator<Item = u32>) -> u64 {
    words.into_iter().fold(so_far, |sum, word| {
        (sum.rotate_left(5) ^ u64::from(word)).wrapping_mul(0x100000001b3)
    })
}

/// Runs the main loop and prints how long it took.
pub fn timed<T>(main_loop: impl FnOnce() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    let value = main_loop()?;
    eprintln!("seconds: {:.4}", start.elapsed().as_secs_f64());
    Ok(value)
}
