//! `paged` and `segments`: blocks are cut from longer ranges. The two differ in the pool's store.

use super::Placer;
use crate::backing::Attempt;
use crate::backing::sizing::{GRANULE, UNSPLIT_SLACK};
use crate::holding::Holding;
use crate::pool::{Miss, State};
use crate::request::{Class, MAX_LEN};

pub(super) struct Split {
    max_split_size: u64,
}

impl Split {
    pub fn always() -> Self {
        Self::up_to(None)
    }

    pub fn up_to(max_split_size: Option<usize>) -> Self {
        Self { max_split_size: max_split_size.map_or(MAX_LEN, |size| MAX_LEN.min(size as u64)) }
    }
}

impl Placer for Split {
    fn largest_hit(&self) -> u64 {
        self.max_split_size
    }

    fn place(&self, state: &mut State, miss: &Miss<'_>) -> Attempt<Holding> {
        if miss.len as u64 > self.max_split_size {
            let len = miss.request.span();
            return state.place_whole(
                miss,
                len.next_multiple_of(GRANULE),
                Some(len..=len + UNSPLIT_SLACK),
            );
        }
        match miss.request.class() {
            Class::Small => Ok(state.place_small(miss)?.map(Holding::block)),
            _ => state.place_large(miss),
        }
    }
}
