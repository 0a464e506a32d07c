//! Graphs that share a pool need about as much as the largest.

use device_cache::{Buffer, Config, Instance};

use crate::helpers::*;
use crate::rig::*;

on_both_backends![seven_graphs_cost_the_largest_in_any_order_on_any_streams];

const ORDERS: [[usize; 7]; 4] = [
    [1, 2, 4, 8, 16, 32, 64],
    [64, 32, 16, 8, 4, 2, 1],
    [8, 32, 1, 4, 64, 2, 16],
    [32, 1, 16, 2, 8, 4, 64],
];

/// The output is allocated while the scratch is live, and so stays behind it.
fn step(instance: &Instance, input: &Buffer, batch: usize) -> Buffer {
    let (mut scratch, output) =
        (filled(instance, batch * 8 * MIB, 0), instance.alloc(input.len()).unwrap());
    scratch.copy_from(input).unwrap();
    unsafe { instance.stream().copy(output.ptr(), scratch.ptr(), output.len()) }.unwrap();
    output
}

fn seven_graphs_cost_the_largest_in_any_order_on_any_streams(rig: &Rig) {
    for (order, output_per_item) in ORDERS.into_iter().flat_map(|it| [(it, KIB), (it, 50 * KIB)]) {
        let (cache, pool, streams) = pooled::<7>(rig, Config::new());
        let mut buckets = Vec::new();
        for (batch, on) in order.into_iter().zip(&streams) {
            let input = on.alloc(batch * output_per_item).unwrap();
            let (graph, output) = captured(&pool, on, || step(on, &input, batch));
            buckets.push((graph, input, output, batch));
        }
        let stats = pool.stats();
        assert!(stats.reserved_bytes <= 512 * MIB / 100 * 102 + 16 * MIB, "{order:?}: {stats:?}");
        for (value, (graph, input, output, batch)) in (1..).zip(&mut buckets) {
            input.fill(value).unwrap();
            graph.launch(&streams[value as usize * 3 % 7]).unwrap();
            assert_holds(&step(&streams[0], input, *batch), value);
            assert_holds(output, value);
        }
        cache.check_invariants().unwrap();
    }
}
