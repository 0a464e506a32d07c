//! A handle to pages: a message that names the server, followed by the id and size of each page.

use std::path::PathBuf;

use crate::error::require;
use crate::segment::MAX_LEN;
use crate::wire::Message;
use crate::{ErrorKind, Result};

const ENTRY_LEN: usize = 16;

pub(super) struct Handle {
    pub server: u64,
    /// The id and the size of each.
    pub pages: Vec<(u64, usize)>,
}

pub(super) fn socket_of(server: u64) -> PathBuf {
    format!("\0vramp-pages-{server:016x}").into()
}

fn header(server: u64, entries: &[u8]) -> Message {
    let (count, checksum) = ((entries.len() / ENTRY_LEN) as u64, crc32fast::hash(entries).into());
    Message::Pages { server, count, checksum }
}

impl Handle {
    pub fn encode(&self) -> Vec<u8> {
        let words = self.pages.iter().flat_map(|&(id, size)| [id, size as u64]);
        let entries: Vec<_> = words.flat_map(u64::to_le_bytes).collect();
        [header(self.server, &entries).encode(), entries].concat()
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let (frame, entries) = bytes.split_at(header(0, &[]).encode().len().min(bytes.len()));
        let found @ Message::Pages { server, count: 1.., .. } = Message::decode(frame)? else {
            return Err(ErrorKind::Malformed("no handle to pages").into());
        };
        let is_whole = found == header(server, entries) && entries.len().is_multiple_of(ENTRY_LEN);
        require(is_whole, ErrorKind::Malformed("altered or cut short"))?;
        let words: Vec<_> = entries.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
        let total = words.chunks(2).fold(0, |total: u64, entry| total.saturating_add(entry[1]));
        require(total <= MAX_LEN, ErrorKind::Malformed("longer than any memory"))?;
        Ok(Self { server, pages: words.chunks(2).map(|it| (it[0], it[1] as usize)).collect() })
    }
}
