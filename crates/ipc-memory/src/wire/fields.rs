//! The fields of a message: fixed in length, and little-endian.

use gpu_sys::LegacyHandle;

use crate::Ticket;

pub(super) trait Field: Sized {
    fn put(&self, bytes: &mut Vec<u8>);
    /// Takes it off the front. `None` if the bytes are too few, or are no value of it.
    fn take(bytes: &mut &[u8]) -> Option<Self>;
}

impl<const N: usize> Field for [u8; N] {
    fn put(&self, bytes: &mut Vec<u8>) {
        bytes.extend(self);
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        let field;
        (field, *bytes) = bytes.split_first_chunk()?;
        Some(*field)
    }
}

impl Field for u64 {
    fn put(&self, bytes: &mut Vec<u8>) {
        self.to_le_bytes().put(bytes);
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        Field::take(bytes).map(Self::from_le_bytes)
    }
}

impl Field for bool {
    fn put(&self, bytes: &mut Vec<u8>) {
        bytes.push((*self).into());
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        Field::take(bytes).and_then(|[byte]: [u8; 1]| (byte < 2).then_some(byte == 1))
    }
}

impl Field for Option<LegacyHandle> {
    fn put(&self, bytes: &mut Vec<u8>) {
        self.is_some().put(bytes);
        self.iter().for_each(|handle| handle.to_bytes().put(bytes));
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        if bool::take(bytes)? {
            Field::take(bytes).map(LegacyHandle::from_bytes).map(Some)
        } else {
            Some(None)
        }
    }
}

impl Field for Ticket {
    fn put(&self, bytes: &mut Vec<u8>) {
        self.device.put(bytes);
        [self.pool, self.segment, self.offset, self.len, self.generation]
            .iter()
            .for_each(|it| it.put(bytes));
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        let device = Field::take(bytes)?;
        let [pool, segment, offset, len, generation] = [(); 5].map(|()| u64::take(bytes));
        Some(Self {
            device,
            pool: pool?,
            segment: segment?,
            offset: offset?,
            len: len?,
            generation: generation?,
        })
    }
}
