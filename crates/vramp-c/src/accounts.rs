//! One device's statistics, counted without threads sharing a cache line.
//!
//! Each thread counts in an *account* that only it writes, and a figure is the sum over all accounts.
//! A peak is the highest such sum, which no thread sees. So each account has *limits*, which together
//! do not exceed the peaks. While it stays within them it cannot have made a new peak. When it does
//! not, it takes the lock, raises the peaks to the sums, and gets room from the other accounts.
//!
//! That keeps peaks exact unless calls overlap. Threads that run side by side would keep taking room
//! from each other, so they may overdraw by a little. A peak may be low by that much.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicUsize};

use crossbeam_utils::CachePadded;
use gpu_sys::lock::{Mutex, rank, thread_index};

use crate::counters::{Counter, Stats, Usage};

const MAX_SMALL: usize = 1 << 20;
/// Further threads share one account, under the lock.
const ACCOUNTS: usize = 128;

/// Rows of the tables below: small blocks, large ones, and for some tables all of them.
const SMALL: usize = 0;
const LARGE: usize = 1;
const ALL: usize = 2;

/// Columns: blocks, the bytes asked for, and the bytes occupied.
type Amounts<T = i64> = [T; 3];

/// By how much the limits together may exceed a peak, for each account, after calls have overlapped.
const OVERDRAFT: Amounts = [1, 1 << 20, 1 << 20];

/// What one block adds to the figures.
#[derive(Clone, Copy)]
pub(crate) struct BlockSize {
    len: usize,
    capacity: usize,
}

#[derive(Default)]
struct Account {
    /// What its thread has allocated less what it has freed, which may be other threads' blocks.
    live: [Amounts<AtomicI64>; 2],
    added: [Amounts<AtomicI64>; 2],
    /// Written only under the lock.
    limits: [Amounts<AtomicI64>; 3],
}

/// What changes only under the lock.
#[derive(Default)]
struct Shared {
    /// Freed blocks that a recorded stream may still use. They count as active, but not as live.
    pending: [Amounts; 3],
    live_peaks: [Amounts; 3],
    active_peaks: [Amounts; 3],
    /// The totals when they were last reset.
    base: Stats,
    /// Only its pages, reserved bytes and refusals are kept here.
    stats: Stats,
}

pub(crate) struct Accounts {
    /// The last is for threads that have none of their own.
    accounts: [CachePadded<Account>; ACCOUNTS + 1],
    /// How many accounts may have been used. With exact peaks it stays zero.
    open: AtomicUsize,
    has_exact_peaks: bool,
    shared: Mutex<rank::Leaf, Shared>,
}

impl BlockSize {
    #[inline(always)]
    pub fn of(len: usize, capacity: usize) -> Self {
        Self { len, capacity }
    }

    #[inline(always)]
    fn class(self) -> usize {
        if self.len <= MAX_SMALL { SMALL } else { LARGE }
    }

    #[inline(always)]
    fn amounts(self) -> Amounts {
        [1, self.len as i64, self.capacity as i64]
    }

    /// Each of its amounts, in the rows that count it.
    fn cells(self) -> impl Iterator<Item = (usize, usize, i64)> {
        [self.class(), ALL]
            .into_iter()
            .flat_map(move |row| (0..3).map(move |it| (row, it, self.amounts()[it])))
    }
}

/// For a figure that has one writer, which spares it an atomic read-modify-write.
#[inline(always)]
fn add_to(figure: &AtomicI64, amount: i64) -> i64 {
    let sum = figure.load(Relaxed).wrapping_add(amount);
    figure.store(sum, Relaxed);
    sum
}

impl Account {
    /// Says whether it is still within its limits.
    #[inline(always)]
    fn add(&self, size: BlockSize) -> bool {
        // With a branch, the addresses below are known before the length has been loaded.
        match size.class() {
            SMALL => self.add_in::<SMALL>(size.amounts()),
            _ => self.add_in::<LARGE>(size.amounts()),
        }
    }

    #[inline(always)]
    fn add_in<const CLASS: usize>(&self, amounts: Amounts) -> bool {
        let mut room = 0;
        for (column, amount) in amounts.into_iter().enumerate() {
            add_to(&self.added[CLASS][column], amount);
            let live = add_to(&self.live[CLASS][column], amount);
            let all = live.wrapping_add(self.live[CLASS ^ 1][column].load(Relaxed));
            room |= self.limits[CLASS][column].load(Relaxed).wrapping_sub(live);
            room |= self.limits[ALL][column].load(Relaxed).wrapping_sub(all);
        }
        room >= 0
    }

    #[inline(always)]
    fn remove(&self, size: BlockSize) {
        for (live, amount) in self.live[size.class()].iter().zip(size.amounts()) {
            add_to(live, -amount);
        }
    }

    fn live(&self, row: usize, column: usize) -> i64 {
        cell(&self.live, row, column)
    }

    /// What is left below a limit.
    fn room(&self, row: usize, column: usize) -> i64 {
        self.limits[row][column].load(Relaxed) - self.live(row, column)
    }

    fn set_room(&self, row: usize, column: usize, room: i64) {
        self.limits[row][column].store(self.live(row, column) + room, Relaxed);
    }
}

fn cell(by_class: &[Amounts<AtomicI64>; 2], row: usize, column: usize) -> i64 {
    let of = |class: usize| by_class[class][column].load(Relaxed);
    if row == ALL { of(SMALL).wrapping_add(of(LARGE)) } else { of(row) }
}

fn all_cells() -> impl Iterator<Item = (usize, usize)> {
    (0..3).flat_map(|row| (0..3).map(move |column| (row, column)))
}

impl Accounts {
    /// With `has_exact_peaks`, all threads count under the lock.
    pub fn new(has_exact_peaks: bool) -> Self {
        let accounts = std::array::from_fn(|_| CachePadded::default());
        Self { accounts, open: AtomicUsize::new(0), has_exact_peaks, shared: Mutex::default() }
    }

    /// Counts a block that the thread with this [`thread_index`] has allocated.
    #[inline(always)]
    pub fn add(&self, thread: usize, size: BlockSize) {
        match self.account_of(thread) {
            Some(account) if account.add(size) => {}
            Some(account) => self.make_room_for(account),
            None => self.add_under_lock(size),
        }
    }

    /// Counts a block that it has freed, and that can be reused at once.
    #[inline(always)]
    pub fn remove(&self, thread: usize, size: BlockSize) {
        match self.account_of(thread) {
            Some(account) => account.remove(size),
            None => self.remove_under_lock(size),
        }
    }

    #[cold]
    fn add_under_lock(&self, size: BlockSize) {
        self.under_lock(|shared, account| {
            if !account.add(size) {
                self.make_room(shared, account);
            }
        });
    }

    #[cold]
    fn remove_under_lock(&self, size: BlockSize) {
        self.under_lock(|_, account| account.remove(size));
    }

    /// Counts one that has been freed, and stays active until [`end_pending`](Self::end_pending).
    pub fn begin_pending(&self, size: BlockSize) {
        self.under_lock(|shared, account| {
            account.remove(size);
            for (row, column, amount) in size.cells() {
                shared.pending[row][column] += amount;
                // Another block in its place could make a peak of active ones.
                add_to(&account.limits[row][column], -amount);
            }
        });
    }

    pub fn end_pending(&self, size: BlockSize) {
        let mut shared = self.shared.lock();
        size.cells().for_each(|(row, column, amount)| shared.pending[row][column] -= amount);
    }

    /// Changes the figures that are not about blocks.
    pub fn change(&self, change: impl FnOnce(&mut Stats)) {
        change(&mut self.shared.lock().stats);
    }

    /// `shortages` is the cache's count of those.
    pub fn stats(&self, shortages: u64) -> Stats {
        let mut shared = self.shared.lock();
        let (mut stats, mut base) = (self.totals(&mut shared, shortages), shared.base);
        for (counter, base) in stats.counters().zip(base.counters()) {
            counter.added = counter.added.saturating_sub(base.added);
            counter.removed = counter.removed.saturating_sub(base.removed);
        }
        Stats {
            shortages: stats.shortages.saturating_sub(base.shortages),
            refusals: stats.refusals - base.refusals,
            ..stats
        }
    }

    pub fn reset_totals(&self, shortages: u64) {
        let mut shared = self.shared.lock();
        shared.base = self.totals(&mut shared, shortages);
    }

    pub fn reset_peaks(&self) {
        let mut shared = self.shared.lock();
        (shared.live_peaks, shared.active_peaks) = Default::default();
        shared.stats.counters().for_each(Counter::reset_peak);
        for (row, column) in all_cells() {
            self.used().for_each(|account| account.set_room(row, column, 0));
            self.raise_peaks(&mut shared, row, column);
        }
    }

    /// The figures as if no total had ever been reset.
    fn totals(&self, shared: &mut Shared, shortages: u64) -> Stats {
        let mut stats = Stats { shortages, ..shared.stats };
        for (row, usage) in
            [&mut stats.small, &mut stats.large, &mut stats.all].into_iter().enumerate()
        {
            let [(blocks, active_blocks), (requested_bytes, _), (allocated_bytes, active_bytes)] =
                [0, 1, 2].map(|column| {
                    let live = self.raise_peaks(shared, row, column);
                    let added = self
                        .used()
                        .fold(0, |sum: i64, it| sum.wrapping_add(cell(&it.added, row, column)))
                        as u64;
                    let counter = |current: i64, peaks: &[Amounts; 3]| {
                        let (current, peak) = (current as u64, peaks[row][column] as u64);
                        Counter { current, peak, added, removed: added.saturating_sub(current) }
                    };
                    let active = live + shared.pending[row][column];
                    (counter(live, &shared.live_peaks), counter(active, &shared.active_peaks))
                });
            *usage = Usage {
                blocks,
                requested_bytes,
                allocated_bytes,
                active_blocks,
                active_bytes,
                ..*usage
            };
        }
        stats
    }

    #[inline(always)]
    fn account_of(&self, index: usize) -> Option<&Account> {
        (index < self.open.load(Relaxed)).then(|| &*self.accounts[index % ACCOUNTS])
    }

    fn used(&self) -> impl Iterator<Item = &Account> {
        self.accounts[..self.open.load(Relaxed)]
            .iter()
            .chain([&self.accounts[ACCOUNTS]])
            .map(|it| &**it)
    }

    /// Runs `body` on the thread's account, which is opened now if it can have one.
    #[cold]
    fn under_lock(&self, body: impl FnOnce(&mut Shared, &Account)) {
        let mut shared = self.shared.lock();
        let index = Some(thread_index()).filter(|&index| index < ACCOUNTS && !self.has_exact_peaks);
        self.open.fetch_max(index.map_or(0, |index| index + 1), Relaxed);
        body(&mut shared, &self.accounts[index.unwrap_or(ACCOUNTS)]);
    }

    #[cold]
    fn make_room_for(&self, account: &Account) {
        self.make_room(&mut self.shared.lock(), account);
    }

    /// Raises the peaks, and brings `account` within its limits again.
    fn make_room(&self, shared: &mut Shared, account: &Account) {
        let others = || self.used().filter(|other| !std::ptr::eq(*other, account));
        // It changes with each call of another thread.
        let activity =
            || others().map(|it| 2 * cell(&it.added, ALL, 0) - it.live(ALL, 0)).sum::<i64>();
        let before = activity();
        for (row, column) in all_cells().filter(|&(row, column)| account.room(row, column) < 0) {
            let live = self.raise_peaks(shared, row, column);
            let active_bound = shared.active_peaks[row][column] - shared.pending[row][column];
            let below_peaks = shared.live_peaks[row][column].min(active_bound) - live;
            let mut room =
                below_peaks - others().map(|it| it.room(row, column).max(0)).sum::<i64>();
            let overdraft = OVERDRAFT[column] * self.open.load(Relaxed) as i64;
            while room < 0
                && (-room > overdraft || activity() == before)
                && let Some(richest) = others().max_by_key(|it| it.room(row, column))
                && let spare @ 1.. = richest.room(row, column)
            {
                // Half, so that a thread which needs much more gets it in a few steps.
                let taken = (spare / 2).max(-room).min(spare);
                richest.set_room(row, column, spare - taken);
                room += taken;
            }
            account.set_room(row, column, room.max(0));
        }
    }

    /// Returns the sum of what is live.
    fn raise_peaks(&self, shared: &mut Shared, row: usize, column: usize) -> i64 {
        // It can be negative for a moment, while a block passes from one thread to another.
        let live = self.used().map(|account| account.live(row, column)).sum::<i64>().max(0);
        let active = live + shared.pending[row][column];
        shared.live_peaks[row][column] = shared.live_peaks[row][column].max(live);
        shared.active_peaks[row][column] = shared.active_peaks[row][column].max(active);
        live
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::sync::atomic::AtomicBool;
    use std::sync::mpsc::channel;

    use super::*;

    type Call = Box<dyn FnOnce(&Accounts) + Send>;

    /// The figures, kept in the plainest way.
    fn count(
        stats: &mut Stats,
        len: usize,
        live: Option<fn(&mut Counter, u64)>,
        active: Option<fn(&mut Counter, u64)>,
    ) {
        stats.change(len <= MAX_SMALL, |usage| {
            let size = len.next_multiple_of(512) as u64;
            if let Some(change) = live {
                change(&mut usage.blocks, 1);
                change(&mut usage.requested_bytes, len as u64);
                change(&mut usage.allocated_bytes, size);
            }
            if let Some(change) = active {
                change(&mut usage.active_blocks, 1);
                change(&mut usage.active_bytes, size);
            }
        });
    }

    #[test]
    fn calls_that_do_not_overlap_give_exact_figures_whichever_threads_make_them() {
        let (accounts, mut random) = (&Accounts::new(false), fastrand::Rng::with_seed(1));
        let (mut expected, mut live, mut pending) = (Stats::default(), Vec::new(), Vec::new());
        std::thread::scope(|scope| {
            let (done, is_done) = channel();
            let threads = [(); 3].map(|()| {
                let ((sender, calls), done) = (channel::<Call>(), done.clone());
                scope.spawn(move || {
                    for call in calls {
                        call(accounts);
                        done.send(()).unwrap();
                    }
                });
                sender
            });
            let size = |len: usize| BlockSize::of(len, len.next_multiple_of(512));
            let (add, remove) = (Some(Counter::add as _), Some(Counter::remove as _));
            for step in 0..20_000 {
                let call: Call = match random.u8(..100) {
                    0 => {
                        expected.counters().for_each(Counter::reset_peak);
                        Box::new(Accounts::reset_peaks)
                    }
                    1 => {
                        expected.counters().for_each(Counter::reset_totals);
                        Box::new(|it| it.reset_totals(0))
                    }
                    2..12 if let Some(len) = pending.pop() => {
                        count(&mut expected, len, None, remove);
                        Box::new(move |it| it.end_pending(size(len)))
                    }
                    choice @ 12..58 if !live.is_empty() => {
                        let (len, waits) =
                            (live.swap_remove(random.usize(..live.len())), choice < 20);
                        count(&mut expected, len, remove, remove.filter(|_| !waits));
                        pending.extend(waits.then_some(len));
                        Box::new(move |it| {
                            if waits {
                                it.begin_pending(size(len))
                            } else {
                                it.remove(thread_index(), size(len))
                            }
                        })
                    }
                    _ => {
                        let len = random.usize(1..2 * MAX_SMALL);
                        live.push(len);
                        count(&mut expected, len, add, add);
                        Box::new(move |it| it.add(thread_index(), size(len)))
                    }
                };
                threads[random.usize(..3)].send(call).unwrap();
                is_done.recv().unwrap();
                // Seldom, since a look raises the peaks to the present sums.
                if step % 37 == 0 {
                    assert_eq!(accounts.stats(0), expected, "at step {step}");
                }
            }
        });
        assert!(accounts.open.load(Relaxed) >= 3);
    }

    #[test]
    fn a_busy_thread_does_not_hide_a_peak_of_large_blocks() {
        const GIB: usize = 1 << 30;
        let (large, small) = (BlockSize::of(GIB, GIB), BlockSize::of(512, 512));
        for _ in 0..50 {
            let (accounts, rounds) = (&Accounts::new(false), &AtomicUsize::new(0));
            let (is_over, peak_is_past) = (&AtomicBool::new(false), &Barrier::new(2));
            std::thread::scope(|scope| {
                scope.spawn(move || {
                    // This leaves the thread room for a large block, which the other one must take.
                    accounts.add(thread_index(), large);
                    accounts.remove(thread_index(), large);
                    while !is_over.load(Relaxed) {
                        accounts.add(thread_index(), small);
                        accounts.remove(thread_index(), small);
                        rounds.fetch_add(1, Relaxed);
                    }
                    accounts.add(thread_index(), large);
                    accounts.remove(thread_index(), large);
                    peak_is_past.wait();
                });
                while rounds.load(Relaxed) < 100 {
                    std::thread::yield_now();
                }
                accounts.add(thread_index(), large);
                is_over.store(true, Relaxed);
                peak_is_past.wait();
                accounts.remove(thread_index(), large);
            });
            assert_eq!(accounts.stats(0).large.requested_bytes.peak, 2 * GIB as u64);
        }
    }
}
