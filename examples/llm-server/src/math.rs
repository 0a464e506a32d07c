//! The model on the CPU: the arithmetic of each kernel, and a reference that uses no device.

use half::bf16;

use crate::model::{HEAD, Matrix, Shape};

/// What a product does beside multiplying. The kernel takes it as a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Product {
    /// Its input is scaled to a mean square of one first.
    Normalised = 0,
    /// The same, and negative outputs become zero.
    Rectified = 1,
    /// It is added to what its output holds.
    Added = 2,
}

pub fn multiply(matrix: &[bf16], input: &[f32], output: &mut [f32], kind: Product) {
    let norm = (input.iter().map(|it| it * it).sum::<f32>() / input.len() as f32 + 1e-6).sqrt();
    for (row, output) in matrix.chunks(input.len()).zip(output) {
        let sum = dot(row, input);
        *output = match kind {
            Product::Normalised => sum / norm,
            Product::Rectified => (sum / norm).max(0.0),
            Product::Added => *output + sum,
        };
    }
}

/// Stores the key and the value of the token at `position`, and attends to all tokens up to that.
pub fn attend(
    shape: Shape,
    (layer, position): (usize, usize),
    qkv: &[f32],
    kv: &mut [bf16],
    output: &mut [f32],
) {
    let key_of = |token| token * shape.kv_per_token() + 2 * layer * shape.width;
    let stored = kv[key_of(position)..].iter_mut().zip(&qkv[shape.width..]);
    stored.for_each(|(stored, &new)| *stored = bf16::from_f32(new));
    for (head, (query, output)) in qkv.chunks(HEAD).zip(output.chunks_mut(HEAD)).enumerate() {
        let part = |token, offset| &kv[key_of(token) + offset + head * HEAD..][..HEAD];
        let scores = Vec::from_iter((0..=position).map(|it| dot(part(it, 0), query) / 8.0));
        let highest = scores.iter().copied().fold(f32::MIN, f32::max);
        let total: f32 = scores.iter().map(|it| (it - highest).exp()).sum();
        output.fill(0.0);
        for (token, score) in scores.iter().enumerate() {
            let (share, value) = ((score - highest).exp() / total, part(token, shape.width));
            output.iter_mut().zip(value).for_each(|(sum, it)| *sum += share * it.to_f32());
        }
    }
}

pub fn embed(table: &[bf16], token: u32, hidden: &mut [f32]) {
    let row = &table[token as usize * hidden.len()..];
    hidden.iter_mut().zip(row).for_each(|(hidden, it)| *hidden = it.to_f32());
}

/// The first of the highest.
pub fn best(logits: &[f32]) -> u32 {
    (0..logits.len()).rev().max_by(|&a, &b| logits[a].total_cmp(&logits[b])).unwrap_or(0) as u32
}

/// The logits that follow each of `tokens`.
pub fn reference_logits(shape: Shape, weights: &[bf16], tokens: &[u32]) -> Vec<Vec<f32>> {
    let mut kv = vec![bf16::ZERO; tokens.len() * shape.kv_per_token()];
    let product = |matrix: Matrix, input: &[f32], kind| {
        let mut output = vec![0.0; matrix.rows];
        multiply(&weights[matrix.range()], input, &mut output, kind);
        output
    };
    let step = |(position, &token): (usize, &u32)| {
        let [mut hidden, mut attended] = [(); 2].map(|()| vec![0.0; shape.width]);
        embed(weights, token, &mut hidden);
        for layer in 0..shape.layers {
            let [qkv, output, up, down] = shape.layer(layer);
            let qkv = product(qkv, &hidden, Product::Normalised);
            attend(shape, (layer, position), &qkv, &mut kv, &mut attended);
            multiply(&weights[output.range()], &attended, &mut hidden, Product::Added);
            let wide = product(up, &hidden, Product::Rectified);
            multiply(&weights[down.range()], &wide, &mut hidden, Product::Added);
        }
        product(shape.unembedding(), &hidden, Product::Normalised)
    };
    tokens.iter().enumerate().map(step).collect()
}

fn dot(weights: &[bf16], values: &[f32]) -> f32 {
    weights.iter().zip(values).map(|(weight, value)| weight.to_f32() * value).sum()
}
