//! Sets of nodes or CPUs, in the kernel's two notations.

use std::collections::BTreeSet;
use std::ffi::c_ulong;
use std::fmt;

/// Far above any kernel's number of CPUs. It keeps a bad list from filling the memory.
const MAX_ID: u32 = 1 << 16;
const WORD_BITS: u32 = c_ulong::BITS;

/// A set of node or CPU numbers. It prints as the kernel does: `0-3,8`.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct IdSet(BTreeSet<u32>);

impl IdSet {
    /// The numbers in rising order.
    pub fn iter(&self) -> impl Iterator<Item = u32> {
        self.0.iter().copied()
    }

    /// Whether `id` is one of them.
    pub fn contains(&self, id: u32) -> bool {
        self.0.contains(&id)
    }

    /// How many there are.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn only(&self) -> Option<u32> {
        self.iter().next().filter(|_| self.len() == 1)
    }

    pub(crate) fn intersection(&self, other: &Self) -> Self {
        Self(&self.0 & &other.0)
    }

    pub(crate) fn parse(list: &str) -> Option<Self> {
        let id = |text: &str| text.parse::<u32>().ok().filter(|&id| id < MAX_ID);
        let mut ids = BTreeSet::new();
        for part in list.trim().split_terminator(',') {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            ids.extend(Some(id(first)?..=id(last)?).filter(|range| !range.is_empty())?);
        }
        Some(Self(ids))
    }

    pub(crate) fn from_mask(mask: &[c_ulong]) -> Self {
        let is_set = |&id: &u32| mask[(id / WORD_BITS) as usize] >> (id % WORD_BITS) & 1 == 1;
        (0..mask.len() as u32 * WORD_BITS).filter(is_set).collect()
    }

    pub(crate) fn to_mask(&self) -> Vec<c_ulong> {
        let mut mask = vec![0; self.0.last().map_or(0, |last| last / WORD_BITS) as usize + 1];
        self.iter().for_each(|id| mask[(id / WORD_BITS) as usize] |= 1 << (id % WORD_BITS));
        mask
    }
}

impl FromIterator<u32> for IdSet {
    fn from_iter<I: IntoIterator<Item = u32>>(ids: I) -> Self {
        Self(ids.into_iter().collect())
    }
}

impl<const N: usize> From<[u32; N]> for IdSet {
    fn from(ids: [u32; N]) -> Self {
        Self(ids.into())
    }
}

impl fmt::Display for IdSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ids: Vec<_> = self.iter().collect();
        let runs = ids.chunk_by(|&id, &next| id + 1 == next).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        if ids.is_empty() { f.pad("none") } else { f.pad(&runs.collect::<Vec<_>>().join(",")) }
    }
}

impl fmt::Debug for IdSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_and_masks_round_trip() {
        let ids = IdSet::parse("0-2,63-64,200\n").unwrap();
        assert_eq!(ids, [0, 1, 2, 63, 64, 200].into());
        assert_eq!(ids.to_string(), "0-2,63-64,200");
        assert_eq!(IdSet::from_mask(&ids.to_mask()), ids);
        assert_eq!(IdSet::parse("\n"), Some(IdSet::default()));
    }

    #[test]
    fn a_bad_list_is_refused() {
        for list in ["x", "3-1", "1,,2", "-1", "0-4000000000"] {
            assert_eq!(IdSet::parse(list), None, "{list}");
        }
    }
}
