//! The strategies, behind one trait.
//!
//! A strategy only decides where a block comes from. Stamps, passing memory between streams, limits,
//! pressure and trims are the pool's. Only memory that lies [outside](Placer::outside) it differs.

mod binned;
mod driver_pool;
mod fitted;
mod split;

use gpu_sys::{Device, Result};
use vramp_pages::Attempt;

use super::State;
use super::miss::Miss;
use crate::config::{Config, Strategy};
use crate::placement::Placement;

pub(super) trait Placer: Send + Sync {
    /// Requests up to this size are served from their stream's own heaps if there is room.
    fn largest_hit(&self) -> u64;

    /// Finds room for any other request. The pool's lock is held.
    fn place(&self, state: &mut State, miss: &Miss<'_>) -> Attempt<Placement>;

    /// The strategy's memory, if that is not in the pool's page table.
    fn outside(&self) -> Option<&driver_pool::DriverPool> {
        None
    }
}

pub(super) fn placer_for(device: &Device, config: &Config) -> Result<Box<dyn Placer>> {
    Ok(match config.strategy {
        Strategy::Paged => Box::new(split::Split::always()),
        Strategy::Segments => Box::new(split::Split::up_to(config.max_split_size)),
        Strategy::Binned => Box::new(binned::Binned::new(config)),
        Strategy::Fitted => Box::new(fitted::Fitted),
        Strategy::DriverPool => Box::new(driver_pool::DriverPool::new(device, config)?),
        Strategy::Direct => Box::new(binned::Binned::without_bins()),
    })
}
