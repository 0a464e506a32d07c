//! Telling a signal to the whole process group, which the program gets by itself, from one to this process.
//!
//! Nothing that comes with a signal says which it is. So a third process of the group keeps the same
//! signals blocked, and is asked whether it has got this one too.

use std::ffi::c_int;
use std::process::{Child, Command, Stdio};

pub struct Witness {
    /// Without it, every signal counts as this process's alone.
    process: Option<Child>,
    /// As a mask, what earlier processes had got and were not asked about.
    unclaimed: u64,
}

impl Witness {
    /// It blocks the signals that this thread does, and ends with this process, which closes its input.
    pub fn start() -> Self {
        let mut command = Command::new("cat");
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        Self { process: command.spawn().ok(), unclaimed: 0 }
    }

    /// Whether it has got `signal` since it was last asked about that.
    pub fn has_seen(&mut self, signal: c_int) -> bool {
        let (seen, bit) = (self.unclaimed | self.pending_signals().unwrap_or(0), 1 << (signal - 1));
        if seen & bit != 0 {
            // A blocked signal stays pending, so the next one needs a new process.
            *self = Self::start();
            self.unclaimed = seen & !bit;
        }
        seen & bit != 0
    }

    fn pending_signals(&self) -> Option<u64> {
        let status =
            std::fs::read_to_string(format!("/proc/{}/status", self.process.as_ref()?.id()))
                .ok()?;
        let mask = status.lines().find_map(|line| line.strip_prefix("ShdPnd:"))?;
        u64::from_str_radix(mask.trim(), 16).ok()
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        // It may have been stopped with its group, and then would not see its input close.
        let _ = self.process.as_mut().map(|it| it.kill().and_then(|()| it.wait()));
    }
}
