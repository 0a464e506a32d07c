//! What `--leak-check` finds and prints.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;

use vramp_run_log::{Kind, Log};

use super::summary::name_of;
use super::symbols::{Caller, Symbols};
use crate::output::{counted, size};

/// Each process that has any, with its findings.
pub struct Leaks(Vec<(String, Vec<Leak>)>);

/// The stacks that lead through one line count together.
struct Leak {
    kind: Kind,
    caller: Caller,
    amounts: Amounts,
}

#[derive(Default)]
struct Amounts {
    live: u64,
    live_bytes: u64,
    /// How many there were after the warm-up and at the end, of the stacks whose number kept rising.
    grown_from: u64,
    grown_to: u64,
}

impl Leaks {
    pub fn find(logs: &[Log], symbols: &mut Symbols) -> Self {
        let all = logs.iter().map(|log| (name_of(log), leaks_of(log, symbols)));
        Self(all.filter(|(_, leaks)| !leaks.is_empty()).collect())
    }

    pub fn are_found(&self) -> bool {
        !self.0.is_empty()
    }
}

fn leaks_of(log: &Log, symbols: &mut Symbols) -> Vec<Leak> {
    let mut by_line = BTreeMap::<_, Amounts>::new();
    for site in log.sites.iter().filter(|site| site.live > 0 || site.growth.is_some()) {
        let amounts = by_line.entry((site.kind, symbols.call_site(&site.frames))).or_default();
        amounts.live += site.live;
        amounts.live_bytes += site.live_bytes;
        if let Some(growth) = &site.growth {
            amounts.grown_from += u64::from(*growth.start());
            amounts.grown_to += u64::from(*growth.end());
        }
    }
    let leak = |((kind, caller), amounts)| Leak { kind, caller, amounts };
    let mut leaks = Vec::from_iter(by_line.into_iter().map(leak));
    leaks.sort_by_key(|leak| (leak.kind, Reverse(leak.amounts.live_bytes)));
    leaks
}

impl fmt::Display for Leaks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.are_found() {
            return writeln!(f, "vramp: no leaks");
        }
        for (process, leaks) in &self.0 {
            writeln!(f, "vramp: leaks in {process}")?;
            leaks.iter().try_for_each(|leak| write!(f, "{leak}"))?;
        }
        Ok(())
    }
}

impl fmt::Display for Leak {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Amounts { live, live_bytes, grown_from, grown_to } = self.amounts;
        let noun = match self.kind {
            Kind::DeviceMemory => "device block",
            Kind::Array => "array",
            Kind::PinnedMemory => "pinned block",
            Kind::Registration => "registration",
            Kind::IpcMapping => "IPC mapping",
            Kind::Stream => "stream",
            Kind::Event => "event",
            Kind::Graph => "graph",
            Kind::ExecutableGraph => "executable graph",
        };
        if live > 0 {
            let bytes =
                if live_bytes > 0 { format!(" of {}", size(live_bytes)) } else { String::new() };
            writeln!(f, "  never freed: {}{bytes}, from {}", counted(live, noun), self.caller)?;
        }
        if grown_to > 0 {
            let at_end = counted(grown_to, noun);
            writeln!(
                f,
                "  kept growing: {grown_from} after the warm-up to {at_end}, from {}",
                self.caller
            )?;
        }
        Ok(())
    }
}
