// Layers, lowest first. A module imports only from the lines above its own.
// 1. addresses, alias_uses, budget
// 2. free_memory, host, page, supply
// 3. table
// 4. check, fixed, growable, sleep, unspill

//! A pool's device memory as the driver sees it.
//!
//! A [`PageTable`] knows each page's state, location, source and mappings, and is the only code that
//! returns device memory to the driver. The table decides nothing: [`vramp_placement::policy`] says
//! which pages to make, and a pool says when one may go.

#![forbid(unsafe_code)]

mod addresses;
mod alias_uses;
mod budget;
mod check;
mod fixed;
mod free_memory;
mod growable;
mod host;
mod page;
mod sleep;
mod supply;
mod table;
mod unspill;

pub use alias_uses::AliasUses;
pub use budget::{Budget, Charge};
pub use check::{Checked, require};
pub use fixed::FixedRange;
pub use host::HostObstacle;
pub use page::Memory;
pub use supply::{Delivery, Order, Supply};
pub use table::{Attempt, Change, Listener, PageTable, Settings, unless_short};
