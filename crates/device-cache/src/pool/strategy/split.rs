//! `paged` and `segments`: blocks are cut from longer ranges. The two differ in the page table.

use vramp_pages::Attempt;
use vramp_placement::policy::{place_large, place_small};
use vramp_placement::{Class, GRANULE, MAX_LEN, UNSPLIT_SLACK};

use super::{Miss, Placer, State};
use crate::placement::Placement;
use crate::pool::gather::Gatherer;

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

    fn place(&self, state: &mut State, miss: &Miss<'_>) -> Attempt<Placement> {
        if miss.asked.len as u64 > self.max_split_size {
            let len = miss.need.request.span();
            return state.place_whole(
                miss,
                len.next_multiple_of(GRANULE),
                Some(len..=len + UNSPLIT_SLACK),
            );
        }
        let (stream, need) = (&mut Gatherer { state, miss }, miss.need);
        Ok(match need.request.class() {
            Class::Small => place_small(stream, need)?.map(Placement::Plain),
            _ => place_large(stream, need)?.map(|it| Placement::large(it, need.request.size)),
        })
    }
}
