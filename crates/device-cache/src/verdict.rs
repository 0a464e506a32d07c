//! A refusal's cause in plain words. The report has the same names for the causes, but must infer a limit.

use bytesize::ByteSize;

use crate::error::OutOfMemory;

impl OutOfMemory {
    /// One sentence on why the request was refused, and one on what would help.
    pub fn verdict(&self) -> String {
        let size = |bytes: usize| ByteSize(bytes as u64);
        let held = self.live + self.cached + self.pending + self.other_pools;
        let on_device = held + self.device_free.unwrap_or(0).saturating_sub(self.headroom);
        let needed = self.live.saturating_add(self.requested);
        let (title, advice) = if self.device_free.is_some() && self.requested > on_device {
            (
                "too large a request",
                format!("It exceeds all {} that there is, so check its shape", size(on_device)),
            )
        } else if self.device_free.is_some() && needed > on_device {
            let missing = needed - on_device;
            let spill = vramp_snapshot::spill_gib((missing + self.spilled) as u64);
            let advice = format!(
                "Keep {} less live, or let it spill with VRAMP_CONF=spill:{spill}GiB",
                size(missing)
            );
            ("too much live memory", advice)
        } else if let Some(limit) = self.limit.filter(|&limit| limit < on_device) {
            let wanted =
                held.saturating_add(self.requested).max(limit) - (self.cached - self.unjoinable);
            ("a limit", format!("Raise it to about {}, or keep less live", size(wanted)))
        } else if needed + self.other_pools > on_device {
            (
                "memory kept by other pools",
                "Delete the graphs or pools that are no longer needed".into(),
            )
        } else if needed + self.other_pools + self.pending > on_device {
            ("pending frees", "Synchronize the streams that used the freed blocks first".into())
        } else {
            (
                "fragmentation",
                "Allocate the blocks that live long together, before the others".into(),
            )
        };
        format!("The cause is {title}. {advice}.")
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
                "live memory. Keep 20 B less live, or let it spill with VRAMP_CONF=spill:1GiB",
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
