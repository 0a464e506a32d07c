//! Which shards have got idle or pending memory since a miss, a trim or a capture last visited them.
//!
//! Such a shard is *dirty* for that visitor, which can pass by all others. Its cost then does not grow with
//! the number of streams.

/// Each has a list of the shards that are dirty for it.
#[derive(Clone, Copy)]
pub(crate) enum Visitor {
    Miss,
    Trim,
    Capture,
}

/// The visitors for which a shard is dirty. It is on their lists, or they have taken it off and are visiting it.
#[derive(Default)]
pub(crate) struct DirtyFlags(u8);

impl Visitor {
    pub const ALL: [Self; 3] = [Self::Miss, Self::Trim, Self::Capture];
}

impl DirtyFlags {
    #[inline(always)]
    pub fn has_all(&self) -> bool {
        self.0 == (1 << Visitor::ALL.len()) - 1
    }

    pub fn has(&self, visitor: Visitor) -> bool {
        self.0 & 1 << visitor as u8 != 0
    }

    pub fn set(&mut self, visitor: Visitor) {
        self.0 |= 1 << visitor as u8;
    }

    pub fn clear(&mut self, visitor: Visitor) {
        self.0 &= !(1 << visitor as u8);
    }
}
