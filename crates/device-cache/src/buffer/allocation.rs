//! A buffer's memory, in a form that costs a hit nothing.

use gpu_sys::DevicePtr;
use vramp_placement::{Block, BlockId, size_for};

use super::extras::Extras;
use crate::once_box::OnceBox;
use crate::placement::{Pieces, Placement};

/// It is flat, so that a hit keeps it in registers.
pub(crate) struct Allocation {
    pub ptr: DevicePtr,
    /// The one block of a plain buffer. Unused if there are extras.
    pub block: BlockId,
    pub extras: OnceBox<Extras>,
}

impl Allocation {
    #[inline(always)]
    pub fn plain(block: Block) -> Self {
        Self { ptr: block.start, block: block.id, extras: OnceBox::empty() }
    }

    /// Its extras, which a plain buffer of `len` bytes gets now.
    pub fn extras(&self, len: usize) -> &Extras {
        let block = Block { id: self.block, start: self.ptr };
        self.extras.get_or_init(|| Extras::new(Pieces::plain(block, size_for(len)), None))
    }

    pub fn extras_mut(&mut self, len: usize) -> &mut Extras {
        self.extras(len);
        self.extras.get_mut().expect("it was just set")
    }
}

impl From<Box<Extras>> for Allocation {
    fn from(extras: Box<Extras>) -> Self {
        Self { ptr: extras.pieces.ptr, block: BlockId::NONE, extras: OnceBox::new(extras) }
    }
}

impl From<Placement> for Allocation {
    fn from(placement: Placement) -> Self {
        match placement {
            Placement::Plain(block) => Self::plain(block),
            Placement::Other(pieces) => Box::new(Extras::new(pieces, None)).into(),
        }
    }
}
