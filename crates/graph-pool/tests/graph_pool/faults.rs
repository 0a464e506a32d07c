//! Each driver call of a graph's life fails in turn.

use device_cache::{Buffer, DeviceCache, Instance};
use gpu_sys::sim::Fault;
use graph_pool::{ErrorKind, GraphPool, Result, persistent};

use crate::helpers::*;
use crate::rig::*;

fn life_of_a_graph(cache: &DeviceCache, [a, side, launcher]: &[Instance; 3]) -> Result<Buffer> {
    let (pool, mut input) = (GraphPool::new(cache)?, launcher.alloc(4 * MIB)?);
    let capture = pool.capture(a)?;
    let [first, _between, third] = [a.alloc(2 * MIB)?, a.alloc(2 * MIB)?, a.alloc(2 * MIB)?];
    drop((first, third));
    side.wait_for(a)?;
    let (mut joined, mut output) = (side.alloc(4 * MIB)?, persistent(|| a.alloc(4 * MIB))?);
    joined.copy_from(&input)?;
    output.copy_from(&joined)?;
    a.wait_for(side)?;
    let (mut graph, layout) = (capture.finish()?, pool.save_layout()?);
    drop(joined);
    input.fill(7)?;
    graph.launch(launcher)?;
    graph.launch(a)?;
    pool.restore_layout(&layout)?.iter_mut().try_for_each(|buffer| buffer.fill(1))?;
    drop((graph, layout));
    pool.trim().map(|_| output)
}

#[test]
fn a_failing_call_gives_a_typed_error_and_loses_nothing() {
    for (config, is_lasting) in
        backings().into_iter().flat_map(|it| [(it.clone(), false), (it, true)])
    {
        for calls in 0.. {
            let rig = Rig::sim();
            let (cache, instances) = rig.cache(config.clone());
            let fault = Fault::after(calls);
            rig.simulator().inject(if is_lasting { fault.lasting() } else { fault });
            let outcome = life_of_a_graph(&cache, &instances);
            let fired = rig.simulator().clear_faults();
            if is_lasting {
                rig.device.synchronize().unwrap();
            }
            match outcome {
                Ok(output) => assert_holds(&output, 7),
                Err(error) => assert!(
                    matches!(error.kind(), ErrorKind::Driver(_) | ErrorKind::Capture(_)),
                    "after {calls} calls: {error}"
                ),
            }
            cache.check_invariants().unwrap();
            assert_holds(&life_of_a_graph(&cache, &instances).unwrap(), 7);
            assert_eq!(rig.simulator().hazards(), [], "after {calls} calls");
            assert_all_goes(&cache);
            if fired == 0 {
                assert!(calls > 50);
                break;
            }
        }
    }
}
