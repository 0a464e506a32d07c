//! Placing blocks in memory that the pool did not choose: a source's segments, or fixed addresses.

use device_cache::graphs::internal::{BlockRequest, FixedRange};
use device_cache::{ErrorKind, Result};
use gpu_sys::DevicePtr;
use vramp_pages::{Attempt, unless_short};
use vramp_placement::ReclaimLevel;
use vramp_placement::policy::Backing;

use super::{Arena, Effort, For, Place, UserId};

impl Arena {
    /// Places a block, in a new segment of the pool's source if it has one and needs that.
    pub(super) fn place_or_fetch(
        &self,
        request: &BlockRequest<'_>,
        owner: For,
        level: ReclaimLevel,
    ) -> Attempt<Place> {
        loop {
            let mut state = self.state();
            let (place, order) = (
                self.place(&mut state, request, owner, Effort::OnDevice(level)),
                state.table.take_order(),
            );
            drop(state);
            let may_fetch = !matches!(owner, For::User { is_loan: true, .. });
            let Some(order) = order.filter(|_| may_fetch && matches!(place, Ok(None))) else {
                return place;
            };
            let Some(delivery) = unless_short(order.fetch(&self.membership.parent.device))? else {
                return Ok(None);
            };
            let state = &mut *self.state();
            let (class, extent) = state.table.add_delivery(delivery)?;
            state.space.attach(class, extent);
        }
    }

    /// Places a block of `user` at `ptr`, where its bytes must be free.
    pub(super) fn place_at(
        &self,
        request: &BlockRequest<'_>,
        user: UserId,
        ptr: DevicePtr,
    ) -> Result<Place> {
        let state = &mut *self.state();
        self.check_awake(state)?;
        let addresses = ptr..ptr.saturating_add(request.shape.size);
        let (pieces, alias) = state.table.map().primary_ranges(addresses);
        let place = Place { ptr, pieces, alias };
        if !state.space.is_free(&place) {
            return Err(ErrorKind::NotIdle(ptr).into());
        }
        state.space.take(&place);
        self.admit(state, request, user, &place);
        Ok(place)
    }

    /// Adds idle pages at those addresses. Says whether there was room.
    pub fn add_fixed(&self, fixed: &FixedRange) -> Result<bool> {
        let state = &mut *self.state();
        self.check_awake(state)?;
        let Some(extents) = state.table.add_fixed(fixed)? else { return Ok(false) };
        extents.into_iter().for_each(|extent| state.space.attach(fixed.class(), extent));
        Ok(true)
    }
}
