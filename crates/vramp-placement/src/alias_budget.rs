//! Whether a new alias is worth its driver calls while memory is plentiful.
//!
//! Growing ends once the pool is large enough. New aliases end only if the layout repeats, and
//! otherwise cost calls for ever. So they are paid for from a budget, and a pool that has spent it grows.

/// What one page in an alias costs. The budget counts in hundredths of a page.
const PRICE: u64 = 100;
/// What a new page earns. A program that repeats its sizes is a loop, and uses its aliases again.
const EARNED_FOR_RECURRING_SIZE: u64 = 4 * PRICE;
const EARNED_FOR_ODD_SIZE: u64 = PRICE * 3 / 4;
/// What an allocation earns, so that a long job can always afford a few more.
const EARNED_FOR_ALLOCATION: u64 = 1;

/// An alias must avoid growth by this share of its length.
const LEAST_SAVING: u64 = 64;
/// Avoiding growth by this share of the pool is a great saving.
const GREAT_SAVING: u64 = 16;
/// After so many sizes in a row that were each a little longer, something grows by concatenation.
/// It outgrows every alias.
const CREEPING: u32 = 4;

/// What a pool may still spend on aliases, and what it has seen of the program's misses.
#[derive(Debug, Default)]
pub(crate) struct AliasBudget {
    /// Negative after an overdraft.
    balance: i64,
    /// A second balance, which aliases that are not [promising](Candidate::is_promising) must pay from
    /// too. Every page adds to it at the lower rate, so a loop's earnings do not go to such aliases.
    for_unpromising: u64,
    /// How many blocks the pool has placed from its last alias to its last miss.
    placed_since_alias: u64,
    /// How many pages it has.
    pages: u64,
    last_size: u64,
    rising_sizes: u32,
}

/// An alias that could be made in place of growing.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Candidate {
    pub len: u64,
    pub pages: u64,
    /// The growth that it avoids.
    pub saved: u64,
    /// What the pool has without that, or the stream if it keeps its memory.
    pub reserved: u64,
    /// Whether the program has asked for this very size before.
    pub size_recurs: bool,
}

impl Candidate {
    fn price(self) -> i64 {
        (PRICE * self.pages).cast_signed()
    }

    fn saves_greatly(self) -> bool {
        self.saved >= self.reserved / GREAT_SAVING
    }

    /// Whether it is likely to be used again, or saves so much that once is enough.
    fn is_promising(self) -> bool {
        self.size_recurs || self.saves_greatly()
    }
}

impl AliasBudget {
    /// Notes a request that no hole and no alias holds, in a pool that has `placed` so many blocks since
    /// the last miss, and has so many pages. Says whether the one before had the same size.
    pub fn note_miss(&mut self, size: u64, placed: u64, pages: u64) -> bool {
        let earned = EARNED_FOR_ALLOCATION * placed;
        self.balance += earned.cast_signed();
        self.for_unpromising += earned;
        self.placed_since_alias += placed;
        self.pages = pages;
        let last = std::mem::replace(&mut self.last_size, size);
        if size != last {
            let has_risen = (last..last + last / 4).contains(&size);
            self.rising_sizes = if has_risen { self.rising_sizes.saturating_add(1) } else { 0 };
        }
        size == last
    }

    /// Notes `new` pages, with which the pool has `all`.
    pub fn note_growth(&mut self, new: u64, all: u64, size_recurs: bool) {
        let rate = if size_recurs { EARNED_FOR_RECURRING_SIZE } else { EARNED_FOR_ODD_SIZE };
        self.balance += (new * rate).cast_signed();
        self.for_unpromising += new * EARNED_FOR_ODD_SIZE;
        self.pages = all;
    }

    pub fn allows(&self, alias: Candidate) -> bool {
        // Frequent misses make the pool grow, which saves the budget for the rare ones that set the peak.
        let is_rare = self.placed_since_alias >= alias.pages;
        let is_affordable = is_rare && PRICE * alias.pages <= self.for_unpromising;
        let least_balance = if is_rare && alias.saves_greatly() { -self.overdraft() } else { 0 };
        (alias.is_promising() || is_affordable)
            && alias.saved >= alias.len / LEAST_SAVING
            && self.rising_sizes < CREEPING
            && self.balance - alias.price() >= least_balance
    }

    pub fn pay_for(&mut self, alias: Candidate) {
        // A shortage makes aliases whatever the balance is.
        self.balance = (self.balance - alias.price()).max(-self.overdraft());
        if !alias.is_promising() {
            self.for_unpromising = self.for_unpromising.saturating_sub(PRICE * alias.pages);
        }
        self.placed_since_alias = 0;
    }

    /// Growth lasts, so rare aliases with a great saving may borrow enough to map each page once more.
    fn overdraft(&self) -> i64 {
        (PRICE * self.pages).cast_signed()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ALIAS: Candidate =
        Candidate { len: 1000, pages: 10, saved: 500, reserved: 100_000, size_recurs: true };

    fn after_growing(size_recurs: bool) -> AliasBudget {
        let mut budget = AliasBudget::default();
        budget.note_growth(100, 100, size_recurs);
        budget
    }

    fn aliases_afforded(mut budget: AliasBudget) -> usize {
        std::iter::from_fn(|| budget.allows(ALIAS).then(|| budget.pay_for(ALIAS))).count()
    }

    #[test]
    fn a_program_that_repeats_its_sizes_affords_more_aliases() {
        assert_eq!([true, false].map(after_growing).map(aliases_afforded), [40, 7]);
    }

    #[test]
    fn a_rare_and_great_saving_may_overdraw_by_the_pools_pages() {
        let (mut budget, great) = (after_growing(true), Candidate { reserved: 1000, ..ALIAS });
        let afforded = (1..).take_while(|_| {
            budget.note_miss(1000, 10, 100);
            budget.allows(great).then(|| budget.pay_for(great)).is_some()
        });
        assert_eq!(afforded.count(), 40 + 10);
    }

    #[test]
    fn a_long_alias_that_saves_little_is_not_made() {
        assert!(!after_growing(true).allows(Candidate { saved: 10, ..ALIAS }));
    }

    #[test]
    fn sizes_that_creep_upwards_get_none_until_one_falls() {
        let mut budget = after_growing(true);
        for size in [1000, 1010, 1010, 1020, 1030, 1040] {
            budget.note_miss(size, 0, 100);
        }
        assert!(!budget.allows(ALIAS));
        budget.note_miss(900, 0, 100);
        assert!(budget.allows(ALIAS));
    }
}
