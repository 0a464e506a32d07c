//! Turning off NCCL's registration of captured buffers, unless the user has chosen otherwise.
//!
//! Each rank decides alone whether its buffer lies in one mapping. With pages the ranks can disagree,
//! and one that says no skips an exchange in which the others wait for ever.

/// The loader calls it, for a linked program before `main`. Later, another thread might be reading
/// the environment.
#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = turn_off_graph_registration;

extern "C" fn turn_off_graph_registration() {
    // SAFETY: both are C strings. The last argument leaves a value that is there already.
    unsafe { libc::setenv(c"NCCL_GRAPH_REGISTER".as_ptr(), c"0".as_ptr(), 0) };
}
