// Layers, lowest first. A module imports only from the lines above its own.
// 1. machine
// 2. contexts, lookup, memory, pages, pools, streams

//! As much of the CUDA driver's interface as `vramp run` and its contract suite need, on one simulated GPU.
//!
//! It keeps the rules that the suite finds on a real driver. A process whose work has raced, or has used
//! memory that it did not have, aborts at its next wait for the device.
#![allow(non_snake_case, reason = "the functions are CUDA's")]
#![allow(clippy::undocumented_unsafe_blocks, reason = "each trusts its arguments as CUDA does")]

/// Exports functions whose bodies have the machine, and may use `?`. They succeed unless they return an error.
macro_rules! export {
    ($machine:ident; $(fn $($name:ident)|+ ($($arguments:tt)*) $body:block)*) => {
        $(export!(@each $machine [$($name)+] ($($arguments)*) $body);)*
    };
    (@each $machine:ident [$($name:ident)+] $arguments:tt $body:block) => {
        $(export!(@one $machine $name $arguments $body);)+
    };
    (@one $machine:ident $name:ident($($argument:tt: $type:ty),* $(,)?) $body:block) => {
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe, unreachable_code, unused_variables)]
        unsafe extern "C" fn $name($($argument: $type),*) -> std::ffi::c_int {
            crate::machine::with(stringify!($name), |$machine| {
                unsafe { $body };
                Ok(())
            })
        }
    };
}

mod contexts;
mod lookup;
mod machine;
mod memory;
mod pages;
mod pools;
mod streams;
