//! A refusal's cause in plain words.

use vramp_snapshot::shortage::Shortage;

use crate::error::OutOfMemory;

impl OutOfMemory {
    /// One sentence on why the request was refused, and one on what would help.
    pub fn verdict(&self) -> String {
        let (cause, advice) = self.shortage().verdict(self.requested as u64);
        format!("The cause is {}. {advice}", cause.title())
    }

    pub(crate) fn shortage(&self) -> Shortage {
        Shortage {
            live: self.live as u64,
            cached: self.cached as u64,
            unjoinable: self.unjoinable as u64,
            pending: self.pending as u64,
            other_pools: self.other_pools as u64,
            device_free: self.device_free.map(|it| it as u64),
            headroom: self.headroom as u64,
            limit: self.limit.map(|it| it as u64),
            spilled: self.spilled as u64,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_cause_is_told_from_the_others() {
        // In all there are 100 bytes, of which 10 are free.
        let verdict = |requested, [live, cached, pending, other_pools]: [usize; 4], limit| {
            let (device, headroom, spilled, not_spilled, snapshot) = Default::default();
            let (unjoinable, device_free) = (cached, Some(10));
            OutOfMemory {
                device,
                requested,
                live,
                cached,
                unjoinable,
                pending,
                device_free,
                limit,
                headroom,
                other_pools,
                spilled,
                not_spilled,
                snapshot,
            }
            .verdict()
        };
        for (found, expected) in [
            (verdict(usize::MAX, [90, 0, 0, 0], None), "too large a request"),
            (
                verdict(30, [90, 0, 0, 0], Some(95)),
                "live memory. Keep 25 B less live, or let it spill with VRAMP_CONF=spill:1GiB",
            ),
            (verdict(8, [90, 0, 0, 0], Some(95)), "a limit. Raise it to about 98 B"),
            (verdict(30, [50, 0, 0, 40], None), "other pools"),
            (verdict(30, [50, 0, 40, 0], None), "pending frees"),
            (verdict(30, [50, 40, 0, 0], Some(200)), "fragmentation"),
        ] {
            assert!(found.contains(expected), "{found}");
        }
    }
}
