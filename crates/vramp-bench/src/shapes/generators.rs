//! Kinds of work that differ from a training loop, as seeded programs.

use std::iter::repeat_n;

use super::program::{Block, GIB, KIB, MIB, Program};

pub type Generator = fn(&mut Program);

/// The shapes whose memory, driver calls and time are compared with the peer's.
pub const SHAPES: &[(&str, Generator)] = &[
    ("kv_concat, 16 KiB a token", |it| kv_concat(it, 16 * KIB)),
    ("kv_concat, 128 KiB a token", |it| kv_concat(it, 128 * KIB)),
    ("growing_buffer", growing_buffer),
    ("batching", batching),
    ("dataframe", dataframe),
    ("sparse_graph", sparse_graph),
    ("model_swap", model_swap),
    ("churn", |it| churn(it, 20_000, 200, (MIB, 64 * MIB))),
    ("many_small", |it| churn(it, 400_000, 200_000, (16, 16 * KIB))),
    ("evicting_cache", |it| evicting_cache(it, 8 * GIB, 256 * MIB)),
    ("huge_then_medium", huge_then_medium),
    ("large_then_small", large_then_small),
    ("small_then_large", small_then_large),
    ("alternating", alternating),
    ("survivors", survivors),
    ("many_streams", many_streams),
    ("tiny_job", tiny_job),
    ("offload", offload),
    ("quantise", quantise),
    ("evict_three_quarters", evict_three_quarters),
    ("large_then_evict", large_then_evict),
    ("comb", comb),
    ("kept_statistics", kept_statistics),
    ("trim_each_step", trim_each_step),
];

/// Shapes that must be granted whole, each with the share of the limit that is live at its peak.
pub const TIGHT: &[(&str, Generator, f64)] = &[
    ("evicting_cache, 8 GiB", |it| evicting_cache(it, 8 * GIB, 256 * MIB), 0.95),
    ("evicting_cache, 76 GiB", |it| evicting_cache(it, 76 * GIB, GIB), 0.98),
    ("comb", comb, 64.0 / 76.0),
    ("attention_scores", attention_scores, 0.997),
];

/// The weights of a language model: attention, three MLP matrices and two norms in each layer.
fn weights(width: usize, layers: usize) -> Vec<usize> {
    let (square, mlp) = (2 * width * width, 2 * width * (width * 43 / 16));
    let layer = [square, square, square, square, mlp, mlp, mlp, 2 * width, 2 * width];
    [2 * width * 50_000].into_iter().chain(layer.repeat(layers)).collect()
}

/// Keys and values that each token lengthens by a concatenation.
fn kv_concat(program: &mut Program, per_token: usize) {
    program.keep(weights(4096, 32));
    let mut cache = program.alloc_each(repeat_n(100 * per_token, 64));
    for tokens in 101..2100 {
        for block in &mut cache {
            let longer = program.alloc(tokens * per_token);
            program.free([std::mem::replace(block, longer)]);
        }
    }
}

/// One result that each batch is appended to.
fn growing_buffer(program: &mut Program) {
    let mut result = program.alloc(MIB);
    for batches in 2..=1500 {
        let (batch, longer) = (program.alloc(MIB), program.alloc(batches * MIB));
        program.free([std::mem::replace(&mut result, longer), batch]);
    }
}

/// A server that admits a request whenever one ends. Each has one block for its keys and values.
fn batching(program: &mut Program) {
    program.keep(weights(4096, 32));
    let mut running: Vec<(usize, Block)> = Vec::new();
    for step in 0..5000 {
        program.free(running.extract_if(.., |(end, _)| *end <= step).map(|(_, block)| block));
        let mut tokens = running.len();
        while running.len() < 64 && tokens < 8192 {
            let (prompt, answer) = (program.size_between(32, 4096), program.size_between(16, 1024));
            running.push((step + answer, program.alloc((prompt + answer) * 128 * KIB)));
            tokens += prompt;
        }
        program.scratch([8, 24, 44, 22].map(|kib| tokens * kib * KIB));
    }
}

/// Queries whose every stage makes a table of a new length from the last. A few results are kept.
fn dataframe(program: &mut Program) {
    let mut results = Vec::new();
    for _ in 0..1000 {
        let (mut rows, columns) =
            (program.size_between(100_000, 50_000_000), program.random.usize(3..13));
        let widths =
            Vec::from_iter((0..columns).map(|_| [1, 4, 8, 8, 20][program.random.usize(..5)]));
        let sizes = |rows: usize| widths.iter().flat_map(move |width| [rows * width, rows / 8]);
        let mut table = program.alloc_each(sizes(rows));
        for _ in 0..program.random.usize(2..6) {
            let index_bytes = rows << program.random.usize(..5);
            let index = program.alloc(index_bytes);
            rows = rows * program.random.usize(10..130) / 100 + 1;
            let next = program.alloc_each(sizes(rows));
            program.free(std::mem::replace(&mut table, next).into_iter().chain([index]));
        }
        results.push(table);
        if results.len() > 6 {
            let dropped = program.take_any(&mut results);
            program.free(dropped);
        }
    }
}

/// Breadth-first searches, whose frontier swells and shrinks by orders of magnitude.
fn sparse_graph(program: &mut Program) {
    const NODES: usize = 20_000_000;
    program.keep([8 * NODES, 64 * NODES]);
    for _ in 0..1000 {
        let (visited, mut frontier) = (program.alloc(4 * NODES), program.alloc(4));
        let depth = program.random.i32(4..9);
        for level in -depth..=depth {
            let share = 1.0 - (f64::from(level) / f64::from(depth + 1)).powi(2);
            let nodes = (NODES as f64).powf(share) as usize * program.random.usize(10..50) / 100;
            let sizes = [(); 2].map(|()| nodes * program.random.usize(32..96));
            let (edges, next) = (program.alloc_each(sizes), program.alloc(4 * nodes));
            program.free(edges.into_iter().chain([std::mem::replace(&mut frontier, next)]));
        }
        program.free([frontier, visited]);
    }
}

/// Two models at a time, of five sizes, each used briefly.
fn model_swap(program: &mut Program) {
    let mut loaded = Vec::new();
    for _ in 0..100 {
        if loaded.len() == 2 {
            let unloaded = program.take_any(&mut loaded);
            program.free(unloaded);
        }
        let width = [768, 1024, 2048, 3072, 4096][program.random.usize(..5)];
        loaded.push(program.alloc_each(weights(width, 12 + width / 200)));
        for _ in 0..20 {
            let tokens = program.random.usize(16..4096);
            program.scratch([2, 6, 8].map(|factor| factor * tokens * width));
        }
    }
}

/// Random sizes with random lifetimes, so nothing repeats.
fn churn(program: &mut Program, steps: usize, live: usize, (low, high): (usize, usize)) {
    let mut blocks = Vec::new();
    for _ in 0..steps {
        if blocks.len() == live {
            let freed = program.take_any(&mut blocks);
            program.free([freed]);
        }
        let bytes = program.size_between(low, high);
        blocks.push(program.alloc(bytes));
    }
}

/// The same, but blocks are evicted to keep their sum within `budget`.
fn evicting_cache(program: &mut Program, budget: usize, longest: usize) {
    let (mut blocks, mut live): (Vec<Block>, _) = (Vec::new(), 0);
    for _ in 0..10_000 {
        let bytes = program.size_between(MIB, longest);
        live += program.scaled(bytes);
        while live > program.scaled(budget) {
            let evicted = program.take_any(&mut blocks);
            live -= evicted.bytes();
            program.free([evicted]);
        }
        blocks.push(program.alloc(bytes));
    }
}

fn huge_then_medium(program: &mut Program) {
    program.scratch([16 * GIB]);
    churn(program, 20_000, 1000, (MIB, 64 * MIB));
}

/// Allocates blocks of random sizes that add up to `total`, and frees all but one in `one_in`.
fn fill_and_thin(program: &mut Program, total: usize, (low, high): (usize, usize), one_in: usize) {
    let (mut freed, mut filled) = (Vec::new(), 0);
    while filled < total {
        let bytes = program.size_between(low, high);
        let block = program.alloc(bytes);
        freed.extend((program.random.usize(..one_in) > 0).then_some(block));
        filled += bytes;
    }
    program.free(freed);
}

fn large_then_small(program: &mut Program) {
    program.scratch(repeat_n(256 * MIB, 16));
    fill_and_thin(program, 4 * GIB, (16 * KIB, MIB), 100);
}

fn small_then_large(program: &mut Program) {
    fill_and_thin(program, 8 * GIB, (16 * KIB, MIB), 100);
    program.keep(repeat_n(256 * MIB, 32));
}

/// A loop whose steps have a phase of small blocks, and one of large blocks.
fn alternating(program: &mut Program) {
    for _ in 0..100 {
        program.scratch(repeat_n(MIB / 2, 600));
        program.scratch([100 * MIB; 3]);
    }
}

/// Training with a varying batch, which keeps one small result from the middle of each step.
fn survivors(program: &mut Program) {
    for _ in 0..3000 {
        let batch = program.random.usize(64..512);
        let sizes = [2, 128, 512, 1024, 4, 256, 64, 256].repeat(2);
        let activations = program.alloc_each(sizes.into_iter().map(|kib| batch * kib * KIB));
        let result = program.size_between(4, MIB);
        program.keep([result]);
        program.free(activations.into_iter().rev());
    }
}

/// Layers that each make a long activation and a short statistic of it. Only the statistics stay.
fn kept_statistics(program: &mut Program) {
    let (long, short) =
        (program.size_between(32 * MIB, 128 * MIB), program.size_between(2 * MIB, 6 * MIB));
    let layer = |_| {
        let activation = program.alloc(long);
        program.keep([short]);
        activation
    };
    let activations = Vec::from_iter((0..16 * GIB / long).map(layer));
    program.free(activations);
}

/// Requests of varying length on 64 streams. Each stream keeps its last output.
fn many_streams(program: &mut Program) {
    let mut outputs = [const { None }; 64];
    for _ in 0..5000 {
        program.stream = program.random.u16(..64);
        let tokens = program.random.usize(16..2048);
        let scratch = program.alloc_each([64, 8 * KIB, 24 * KIB].map(|width| tokens * width));
        let last = outputs[usize::from(program.stream)].replace(program.alloc(tokens * 8 * KIB));
        program.free(scratch.into_iter().chain(last));
    }
}

/// A model of a few MiB, whose epochs end with a short batch.
fn tiny_job(program: &mut Program) {
    let weights = [(); 8].map(|()| program.size_between(4 * KIB, MIB));
    let activations = [(); 8].map(|()| program.size_between(128 * KIB, 4 * MIB));
    program.keep(weights.repeat(3));
    for step in 1..=200 {
        let forward =
            program.alloc_each(activations.map(|it| if step % 50 == 0 { it / 3 } else { it }));
        program.scratch(weights);
        program.free(forward.into_iter().rev());
    }
}

/// As `from_pretrained`, which first allocates and frees one block of the model's size.
fn load_model(program: &mut Program) -> Vec<(usize, Block)> {
    let sizes = weights(3072, 28);
    program.scratch([sizes.iter().sum()]);
    sizes.into_iter().map(|bytes| (bytes, program.alloc(bytes))).collect()
}

/// The MLPs of a loaded model move to the host.
fn offload(program: &mut Program) {
    let is_mlp = |bytes: &usize| (40 * MIB..60 * MIB).contains(bytes);
    let model = load_model(program);
    program.free(model.into_iter().filter(|(bytes, _)| is_mlp(bytes)).map(|(_, block)| block));
}

/// Each matrix of a loaded model is replaced by one of half the size, with its scales.
fn quantise(program: &mut Program) {
    for (bytes, block) in load_model(program).into_iter().filter(|(bytes, _)| *bytes > MIB) {
        let as_floats = program.alloc(2 * bytes);
        program.keep([bytes / 2, bytes / 1024]);
        program.free([as_floats, block]);
    }
}

fn evict_three_quarters(program: &mut Program) {
    fill_and_thin(program, 60 * GIB, (2 * MIB, 64 * MIB), 4);
}

/// The same in the memory of a training step.
fn large_then_evict(program: &mut Program) {
    program.scratch(repeat_n(512 * MIB, 64));
    fill_and_thin(program, 30 * GIB, (2 * MIB, 64 * MIB), 4);
}

/// Every second weight of a loaded model is freed, and one block then takes most of the device.
fn comb(program: &mut Program) {
    program.scratch([48 * GIB]);
    let weights = program.alloc_each(repeat_n(64 * MIB, 768));
    program.free(weights.into_iter().step_by(2));
    program.keep([40 * GIB]);
}

/// A training loop that calls `empty_cache` after each step, while its gradients are live.
fn trim_each_step(program: &mut Program) {
    program.keep(repeat_n(8 * MIB, 32).chain([32 * MIB]));
    let mut gradients = Vec::new();
    for _ in 0..10 {
        let mut saved = Vec::new();
        for _ in 0..16 {
            program.free(gradients.pop().into_iter().flatten());
            let [normed, wide, activated, output, sum] =
                [32, 128, 128, 32, 32].map(|it| program.alloc(it * MIB));
            program.free([output]);
            saved.push([sum, activated, wide, normed]);
        }
        program.scratch([64 * MIB]);
        let mut flowing = program.alloc(32 * MIB);
        for [sum, activated, wide, normed] in saved.into_iter().rev() {
            let [of_activated, of_second] = [128, 8].map(|it| program.alloc(it * MIB));
            program.free([sum, activated]);
            let of_wide = program.alloc(128 * MIB);
            program.free([of_activated, wide]);
            let [of_normed, of_first] = [32, 8].map(|it| program.alloc(it * MIB));
            program.free([of_wide, normed]);
            let next = program.alloc(32 * MIB);
            program.free([of_normed, std::mem::replace(&mut flowing, next)]);
            gradients.push([of_first, of_second]);
        }
        program.free([flowing]);
        program.trim();
    }
}

/// Layers that each keep some of their few huge blocks for the backward pass, until the device is full.
fn attention_scores(program: &mut Program) {
    let scores = 3900 * MIB + program.random.usize(..200 * MIB);
    for _ in 0..6 {
        let [raw, _mask, masked, _weights] =
            [scores, scores / 4, scores, scores].map(|it| program.alloc(it));
        let [wide, _dropped, _output] =
            [scores / 9, scores, scores / 37].map(|it| program.alloc(it));
        program.free([raw, masked, wide]);
    }
}
