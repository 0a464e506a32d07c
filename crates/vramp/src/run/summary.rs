//! What `--summary` prints.

use std::fmt;

use vramp_run_log::{Call, Calls, Log};

pub struct Summary<'a>(pub &'a [Log]);

impl fmt::Display for Summary<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for log in self.0 {
            writeln!(f, "vramp: the allocations of {}", name_of(log))?;
            writeln!(f, "  {:<16}{:>12}{:>16}", "", "served", "passed through")?;
            for (call, Calls { served, passed }) in Call::ALL.into_iter().zip(log.calls) {
                let name = match call {
                    Call::Plain => "plain",
                    Call::Pitched => "pitched",
                    Call::StreamOrdered => "stream-ordered",
                    Call::Pinned => "pinned",
                };
                writeln!(f, "  {name:<16}{served:>12}{passed:>16}")?;
            }
        }
        Ok(())
    }
}

pub fn name_of(log: &Log) -> String {
    format!("{} (process {})", log.name.escape_debug(), log.pid)
}
