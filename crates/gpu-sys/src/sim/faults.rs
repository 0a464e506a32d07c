//! Counting calls, and failing the chosen ones.

use std::collections::BTreeMap;

use crate::{Call, Error, ErrorKind, Result};

/// A call that will fail.
#[derive(Clone, Debug)]
#[must_use]
pub struct Fault {
    to_skip: u64,
    call: Option<Call>,
    kind: ErrorKind,
    lasting: bool,
}

impl Fault {
    /// Lets `calls` calls pass, then fails one with [`ErrorKind::Other`].
    pub fn after(calls: u64) -> Self {
        Self { to_skip: calls, call: None, kind: ErrorKind::Other, lasting: false }
    }

    /// Counts and fails only calls of this kind.
    pub fn of(self, call: Call) -> Self {
        Self { call: Some(call), ..self }
    }

    /// Fails with this kind of error.
    pub fn with(self, kind: ErrorKind) -> Self {
        Self { kind, ..self }
    }

    /// Fails every later call too.
    pub fn lasting(self) -> Self {
        Self { lasting: true, ..self }
    }
}

#[derive(Default)]
pub(super) struct Faults {
    calls: BTreeMap<Call, u64>,
    armed: Vec<Fault>,
    fired: u64,
}

impl Faults {
    pub fn inject(&mut self, fault: Fault) {
        self.armed.push(fault);
    }

    pub fn clear(&mut self) -> u64 {
        self.armed.clear();
        std::mem::take(&mut self.fired)
    }

    pub fn calls(&self, call: Call) -> u64 {
        self.calls.get(&call).copied().unwrap_or(0)
    }

    pub fn total_calls(&self) -> u64 {
        self.calls.values().sum()
    }

    /// Counts a call, and fails it if a fault is due.
    pub fn admit(&mut self, call: Call) -> Result<()> {
        *self.calls.entry(call).or_default() += 1;
        let mut failure = None;
        self.armed.retain_mut(|fault| {
            if fault.call.is_some_and(|chosen| chosen != call) {
                return true;
            }
            if fault.to_skip > 0 {
                fault.to_skip -= 1;
                return true;
            }
            failure = Some(fault.kind);
            fault.lasting
        });
        let Some(kind) = failure else { return Ok(()) };
        self.fired += 1;
        Err(Error::in_call(call, kind, format_args!("injected fault ({kind:?})")))
    }
}
