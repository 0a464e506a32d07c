//! A decoder-only transformer's shape and its file: a header, and then all matrices as bf16, row by row.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use half::bf16;

const MAGIC: u32 = u32::from_le_bytes(*b"TINY");
pub const HEADER_BYTES: u64 = 16;
/// The width of one attention head.
pub const HEAD: usize = 64;

#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Shape {
    #[arg(long, default_value_t = 4096)]
    pub vocabulary: usize,
    /// A multiple of 256
    #[arg(long, default_value_t = 2048)]
    pub width: usize,
    #[arg(long, default_value_t = 12)]
    pub layers: usize,
}

/// Where one matrix is among the weights.
#[derive(Clone, Copy, Debug)]
pub struct Matrix {
    pub start: usize,
    pub rows: usize,
    pub columns: usize,
}

impl Matrix {
    pub fn range(&self) -> Range<usize> {
        self.start..self.start + self.rows * self.columns
    }

    fn then(&self, rows: usize, columns: usize) -> Self {
        Self { start: self.range().end, rows, columns }
    }
}

impl Shape {
    pub fn embedding(&self) -> Matrix {
        Matrix { start: 0, rows: self.vocabulary, columns: self.width }
    }

    pub fn unembedding(&self) -> Matrix {
        self.embedding().then(self.vocabulary, self.width)
    }

    /// For queries, keys and values together, for the attention's output, and the MLP's two.
    pub fn layer(&self, index: usize) -> [Matrix; 4] {
        let width = self.width;
        let start = self.unembedding().range().end + index * 12 * width * width;
        let qkv = Matrix { start, rows: 3 * width, columns: width };
        let output = qkv.then(width, width);
        let up = output.then(4 * width, width);
        [qkv, output, up, up.then(width, 4 * width)]
    }

    pub fn weights(&self) -> usize {
        self.layer(self.layers)[0].start
    }

    /// The elements of the KV cache for one token: a key and a value for each layer.
    pub fn kv_per_token(&self) -> usize {
        2 * self.layers * self.width
    }

    /// Opens a model's file, and reads its header.
    pub fn open(path: &Path) -> Result<(Self, File)> {
        let read = || -> Result<_> {
            let (file, mut header) = (File::open(path)?, [0_u32; 4]);
            file.read_exact_at(bytemuck::cast_slice_mut(&mut header), 0)?;
            let [_, vocabulary, width, layers] = header.map(|it| it as usize);
            ensure!(header[0] == MAGIC, "it is not a file that `make-model` has written");
            let shape = Self { vocabulary, width, layers };
            shape.check()?;
            let expected = HEADER_BYTES + 2 * shape.weights() as u64;
            ensure!(
                file.metadata()?.len() == expected,
                "its header says that it has {expected} bytes"
            );
            Ok((shape, file))
        };
        read().with_context(|| format!("cannot read the model {}", path.display()))
    }

    /// Writes a new file with random weights, scaled so that activations keep their size.
    pub fn write_random(&self, path: &Path) -> Result<()> {
        self.check()?;
        let file =
            File::create_new(path).with_context(|| format!("cannot create {}", path.display()))?;
        let (mut file, mut random) = (BufWriter::new(file), fastrand::Rng::with_seed(1));
        let header = [MAGIC, self.vocabulary as u32, self.width as u32, self.layers as u32];
        file.write_all(bytemuck::cast_slice(&header))?;
        let layers = (0..self.layers).flat_map(|index| self.layer(index));
        for matrix in [self.embedding(), self.unembedding()].into_iter().chain(layers) {
            let scale = if matrix.start == 0 { 1.0 } else { 4.0 / (matrix.columns as f32).sqrt() };
            let mut row = vec![bf16::ZERO; matrix.columns];
            for _ in 0..matrix.rows {
                row.fill_with(|| bf16::from_f32(scale * (random.f32() - 0.5)));
                file.write_all(bytemuck::cast_slice(&row))?;
            }
        }
        Ok(file.flush()?)
    }

    fn check(&self) -> Result<()> {
        let Self { vocabulary, width, layers } = *self;
        ensure!(
            width.is_multiple_of(256) && (256..=16_384).contains(&width),
            "the width must be a multiple of 256, up to 16,384"
        );
        ensure!((1..=1 << 18).contains(&vocabulary), "the vocabulary must be from 1 to 262,144");
        ensure!((1..=256).contains(&layers), "there must be from 1 to 256 layers");
        Ok(())
    }
}
