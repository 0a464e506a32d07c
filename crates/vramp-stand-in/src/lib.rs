// Layers, lowest first. A module imports only from the lines above its own.
// 1. driver, pools
// 2. blocks, log, notices
// 3. device
// 4. process
// 5. janitor
// 6. contexts
// 7. memory, ordered, pinned, queries
// 8. exports

//! A library that bears the CUDA driver's name, and serves its allocation calls from vramp's caches.
//!
//! It depends on the real driver under another name, so the loader finds every other function there.
//! It has no policy of placement: it decides only which calls it can answer as the driver would, and
//! passes the rest on untouched. The manual's architecture page gives the reasons.
#![allow(non_snake_case, reason = "the functions are CUDA's")]

mod blocks;
mod contexts;
mod device;
mod driver;
mod exports;
mod janitor;
mod log;
mod memory;
mod notices;
mod ordered;
mod pinned;
mod pools;
mod process;
mod queries;
