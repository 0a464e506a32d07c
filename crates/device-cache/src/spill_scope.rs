//! What a thread says about spilling the memory that it allocates.

use gpu_sys::Disturbance;

use crate::scoped::{self, Scope, Stack};

thread_local!(static SCOPES: Stack<SpillScope> = const { Stack::new() });

/// When a request may get host pages, in a cache that [spills](crate::Config::spill).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SpillScope {
    /// After all else that a shortage does.
    Usual,
    /// Also ahead of a shortage. Beside the live buffers, the program will need `scratch` bytes.
    Cold {
        scratch: u64,
    },
    /// Not in this attempt, since the caller has other memory to try first.
    NotYet,
    Never,
}

/// Keeps [`cold`] or [`no_spill`] in force.
#[derive(Debug)]
#[must_use = "the scope ends with the guard"]
pub struct SpillGuard {
    _scope: Scope<SpillScope>,
    /// A hit would not look at the scope.
    _no_hits: Option<Disturbance>,
}

/// Marks what this thread allocates while the guard lives as seldom read, as an optimizer's state is.
///
/// In a cache that [spills](crate::Config::spill), such a buffer goes to the host as soon as the peak of
/// the other buffers so far leaves no room for it, so that they can stay on the device. Allocations on
/// all threads take a little longer while the guard lives.
pub fn cold() -> SpillGuard {
    cold_beside(0)
}

/// As [`cold`], in a program that has not reached its peak yet: it will need `scratch` bytes beside the
/// buffers that are live now.
pub fn cold_beside(scratch: usize) -> SpillGuard {
    let scope = SpillScope::Cold { scratch: scratch as u64 };
    SpillGuard { _scope: scoped::push(&SCOPES, scope), _no_hits: Some(Disturbance::begin()) }
}

/// Refuses what this thread allocates while the guard lives rather than spill it, even if it is [`cold`].
///
/// This is for code that looks for the largest size that fits. Its buffers do not raise the peak that
/// cold ones make room for.
pub fn no_spill() -> SpillGuard {
    SpillGuard { _scope: scoped::push(&SCOPES, SpillScope::Never), _no_hits: None }
}

/// Refuses a request where a shortage would spill it. Cold buffers are placed as ever.
pub fn put_off_spill() -> Option<SpillGuard> {
    let guard = || SpillGuard { _scope: scoped::push(&SCOPES, SpillScope::NotYet), _no_hits: None };
    (SpillScope::current() == SpillScope::Usual).then(guard)
}

impl SpillScope {
    pub fn current() -> Self {
        let never = scoped::latest(&SCOPES, |scope| *scope == Self::Never);
        never.or_else(|| scoped::latest(&SCOPES, |_| true)).unwrap_or(Self::Usual)
    }

    pub fn is_cold(self) -> bool {
        matches!(self, Self::Cold { .. })
    }
}
