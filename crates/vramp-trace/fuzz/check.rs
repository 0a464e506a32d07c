//! What must hold for any bytes at all.

use vramp_trace::{Contents, Op, Region};

pub fn refused_or_consistent(bytes: &[u8]) {
    let mut reader = match Contents::read(bytes, None) {
        Ok(Contents::Still(still)) => {
            checked_size(&still.regions);
            return;
        }
        Ok(calls) => calls.into_reader().unwrap(),
        Err(error) => return assert!(!error.to_string().is_empty()),
    };
    let (mut slots, mut pools) = (Vec::new(), vec![true]);
    while let Some(Ok(op)) = reader.next() {
        match op {
            Op::Alloc { slot, bytes, stream, pool, .. } => {
                slots.extend((slot == slots.len()).then_some(None));
                assert_eq!(slots[slot].replace((bytes, stream)), None);
                assert!(pools[pool] && stream < reader.stream_ids().len());
                drop(reader.site());
            }
            Op::Free { slot, bytes, stream, .. } => {
                assert_eq!(slots[slot].take(), Some((bytes, stream)));
            }
            Op::Use { slot, .. } => assert!(slots[slot].is_some()),
            Op::OpenPool { pool, .. } | Op::OpenGraphPool { pool, .. } => {
                pools.extend((pool == pools.len()).then_some(false));
                assert!(!std::mem::replace(&mut pools[pool], true));
            }
            Op::ClosePool { pool, .. } => assert!(std::mem::take(&mut pools[pool])),
            _ => {}
        }
    }
    assert!(reader.next().is_none());
    if let Some((layout, original)) = reader.original_layout().zip(reader.original()) {
        assert_eq!(checked_size(&layout), original.reserved_bytes);
    }
}

fn checked_size(regions: &[Region]) -> u64 {
    let spans = || regions.iter().flat_map(|region| &region.spans);
    assert!(spans().all(|span| span.requested <= span.size));
    let total = spans().try_fold(0_u64, |total, span| total.checked_add(span.size));
    total.expect("a layout's size fits")
}
