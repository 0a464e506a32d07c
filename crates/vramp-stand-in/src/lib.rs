// Layers, lowest first. A module imports only from the lines above its own.
// 1. driver, pools
// 2. blocks, log
// 3. device, notices
// 4. process
// 5. late_frees, threads
// 6. janitor, shortcuts
// 7. contexts
// 8. captures, memory, pool_calls, queries
// 9. pinned, streams
// 10. ordered
// 11. exports

//! A library that bears the CUDA driver's name, and serves its allocation calls from vramp's caches.
//!
//! It depends on the real driver under another name, so the loader finds every other function there.
//! It has no policy of placement: it decides only which calls it can answer as the driver would, and
//! passes the rest on untouched. The manual's architecture page gives the reasons.
#![allow(non_snake_case, reason = "the functions are CUDA's")]

mod blocks;
mod captures;
mod contexts;
mod device;
mod driver;
mod exports;
mod janitor;
mod late_frees;
mod log;
mod memory;
mod notices;
mod ordered;
mod pinned;
mod pool_calls;
mod pools;
mod process;
mod queries;
mod shortcuts;
mod streams;
mod threads;
