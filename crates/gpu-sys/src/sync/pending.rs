//! Freed memory that queued work may still use.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::sync_point::SyncPoint;
use super::timeline::Timeline;

/// One entry of a [`PendingList`].
#[derive(Debug)]
pub struct Pending<T> {
    /// What has been freed.
    pub value: T,
    /// How much memory that is.
    pub bytes: u64,
    /// The work that must finish first.
    pub until: Vec<SyncPoint>,
    /// How many entries the list had been given before it.
    pub serial: u64,
}

/// By stamp, and then by serial.
type Queue<T> = BTreeMap<(u64, u64), Pending<T>>;

/// Values that wait for queued work. Taking those whose work has finished costs no more with many
/// that are still waiting.
///
/// A timeline's work finishes in the order of its stamps. So each value waits in the queue of one
/// timeline at a time, sorted by stamp, and a look at a queue ends at its first unfinished stamp.
#[derive(Debug)]
pub struct PendingList<T> {
    queues: Vec<(Arc<Timeline>, Queue<T>)>,
    awaited: Vec<SyncPoint>,
    bytes: u64,
    pushes: u64,
}

impl<T> Default for PendingList<T> {
    fn default() -> Self {
        Self { queues: Vec::new(), awaited: Vec::new(), bytes: 0, pushes: 0 }
    }
}

impl<T> PendingList<T> {
    /// Adds a value.
    ///
    /// # Panics
    /// If it waits for nothing.
    pub fn push(&mut self, value: T, bytes: u64, until: Vec<SyncPoint>) {
        until.iter().for_each(|point| point.merge_into(&mut self.awaited));
        self.enqueue(Pending { value, bytes, until, serial: self.pushes }, 0);
        self.bytes += bytes;
        self.pushes += 1;
    }

    /// Whether nothing waits.
    pub fn is_empty(&self) -> bool {
        self.queues.is_empty()
    }

    /// The bytes of all entries.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The serial that the next entry will get.
    pub fn next_serial(&self) -> u64 {
        self.pushes
    }

    /// The latest point of each timeline that some entry may be waiting for. These are what to poll.
    pub fn awaited(&self) -> &[SyncPoint] {
        &self.awaited
    }

    /// All entries, in no particular order.
    pub fn iter(&self) -> impl Iterator<Item = &Pending<T>> {
        self.queues.iter().flat_map(|(_, queue)| queue.values())
    }

    /// Removes the entries whose every point has passed, and returns them oldest first. `passed`
    /// gives the highest stamp of a timeline that counts as such.
    pub fn take_passed(&mut self, passed: impl Fn(&Timeline) -> u64) -> Vec<Pending<T>> {
        let mut due = Vec::new();
        for (timeline, queue) in &mut self.queues {
            let passed = passed(timeline);
            while let Some(first) = queue.first_entry().filter(|it| it.key().0 <= passed) {
                due.push(first.remove());
            }
        }
        let mut taken = Vec::new();
        for entry in due {
            match entry.until.iter().position(|it| passed(&it.timeline) < it.stamp) {
                Some(next) => self.enqueue(entry, next),
                None => taken.push(entry),
            }
        }
        self.account_for(taken)
    }

    /// Polls, and removes the entries whose work [is over](SyncPoint::is_over).
    pub fn take_over(&mut self) -> Vec<Pending<T>> {
        let over = Vec::from_iter(self.awaited.iter().filter(|point| point.is_over()).cloned());
        self.take_passed(|timeline| {
            let point = over.iter().find(|point| std::ptr::eq(&*point.timeline, timeline));
            point.map_or(timeline.finished(), |point| point.stamp.max(timeline.finished()))
        })
    }

    /// Removes the `chosen` entries, and returns them oldest first. It looks at every entry.
    pub fn take_chosen(&mut self, chosen: impl Fn(&Pending<T>) -> bool) -> Vec<Pending<T>> {
        let queues = self.queues.iter_mut();
        let taken = queues.flat_map(|(_, queue)| queue.extract_if(.., |_, it| chosen(it)));
        let taken = taken.map(|(_, entry)| entry).collect();
        self.account_for(taken)
    }

    fn account_for(&mut self, mut taken: Vec<Pending<T>>) -> Vec<Pending<T>> {
        self.queues.retain(|(_, queue)| !queue.is_empty());
        self.awaited.retain(|point| !self.queues.is_empty() && !point.is_known_done());
        self.bytes -= taken.iter().map(|entry| entry.bytes).sum::<u64>();
        taken.sort_unstable_by_key(|entry| entry.serial);
        taken
    }

    /// Puts it in the queue of the point with this index.
    fn enqueue(&mut self, entry: Pending<T>, index: usize) {
        let SyncPoint { timeline, stamp } = &entry.until[index];
        let known = self.queues.iter().position(|(it, _)| Arc::ptr_eq(it, timeline));
        let queue = known.unwrap_or_else(|| {
            self.queues.push((timeline.clone(), BTreeMap::new()));
            self.queues.len() - 1
        });
        self.queues[queue].1.insert((*stamp, entry.serial), entry);
    }
}

#[cfg(all(test, feature = "sim"))]
mod tests {
    use super::*;
    use crate::sync::Scope;

    #[test]
    fn an_entry_leaves_after_its_last_point_and_a_look_skips_those_that_wait() {
        let device = crate::sim::Simulator::new().driver().device(0).unwrap();
        let [a, b] = [(); 2].map(|()| Timeline::new(&device, Scope::Stream));
        let at = |timeline: &Arc<Timeline>, stamp| SyncPoint { timeline: timeline.clone(), stamp };
        let mut list = PendingList::default();
        list.push('x', 1, vec![at(&a, 2), at(&b, 5)]);
        list.push('y', 2, vec![at(&a, 1)]);
        (0..1000).for_each(|_| list.push('z', 4, vec![at(&b, 9)]));

        let asked = std::cell::Cell::new(0);
        let mut take = |of_a, of_b| -> String {
            let passed = |it: &Timeline| {
                asked.set(asked.get() + 1);
                if std::ptr::eq(it, &*a) { of_a } else { of_b }
            };
            list.take_passed(passed).iter().map(|entry| entry.value).collect()
        };
        assert_eq!([take(0, 0), take(2, 4), take(2, 5)], ["", "y", "x"]);
        assert!(asked.get() < 20, "{asked:?}");
        assert_eq!(list.bytes(), 4000);
        assert_eq!(list.take_chosen(|_| true).len(), 1000);
        assert!(list.is_empty() && list.awaited().is_empty());
    }
}
