//! Formatting rows in trace format version 2.

use std::sync::Arc;

use gpu_sys::{Device, StreamId};
use rustc_hash::FxHashMap;

use super::row::{Declared, PoolNumber, Row};
use crate::placement::Key;
use crate::tracking::CallSite;

const HEAD: &str = "op,id,bytes,stream,pool,tag,site,name\nversion,2,,,,,,\n";
/// What readers accept.
const MAX_STREAMS: u64 = 4096;
const MAX_TEXT: usize = 1024;
/// Room for an `op` and four numbers.
const LONGEST_START: usize = 96;

/// The columns `id`, `bytes`, `stream` and `pool`.
type Numbers = [Option<u64>; 4];

pub(super) struct Writer {
    text: Vec<u8>,
    /// Ids are small and used again, so that rows are short and spreadsheets keep their digits.
    live: FxHashMap<Key, Live>,
    spare_ids: Vec<u64>,
    streams: FxHashMap<StreamId, u64>,
    last_stream: Option<(StreamId, u64)>,
    site: Option<Arc<CallSite>>,
    requested: u64,
    peak_requested: u64,
}

struct Live {
    id: u64,
    len: u64,
    stream: u64,
}

impl Writer {
    pub fn new(device: &Device) -> Self {
        let (live, spare_ids, streams, last_stream, site, requested, peak_requested) =
            Default::default();
        let mut rows = Self {
            text: HEAD.into(),
            live,
            spare_ids,
            streams,
            last_stream,
            site,
            requested,
            peak_requested,
        };
        let [ordinal, total] = [device.ordinal(), device.total_memory()].map(|it| Some(it as u64));
        rows.row_with_text("device", [ordinal, total, None, None], ["", "", device.name()]);
        rows
    }

    /// The rows since the last `clear`.
    pub fn text(&self) -> &[u8] {
        &self.text
    }

    pub fn clear(&mut self) {
        self.text.clear();
    }

    #[inline(always)]
    pub fn add(&mut self, row: Row) {
        match row {
            Row::Site(site) => self.site = Some(site),
            Row::Alloc { key, len, stream, pool } => {
                let id = self.spare_ids.pop().unwrap_or(self.live.len() as u64);
                let stream = self.number_of(stream);
                self.live.insert(key, Live { id, len, stream });
                self.requested += len;
                self.peak_requested = self.peak_requested.max(self.requested);
                self.row_with_site("alloc", [Some(id), Some(len), Some(stream), column(pool)]);
            }
            Row::Free { key } => {
                let Some(Live { id, len, stream }) = self.live.remove(&key) else { return };
                self.spare_ids.push(id);
                self.requested -= len;
                self.row("free", [Some(id), Some(len), Some(stream), None]);
            }
            Row::Refuse { len, stream, pool, shortage } => {
                let numbers = [None, Some(len), Some(self.number_of(stream)), column(pool)];
                self.row_with_site_and_name("refuse", numbers, &shortage.to_json());
            }
            Row::Use { key, stream } => self.use_row("use", key, stream),
            Row::Share { key, stream } => self.use_row("share", key, stream),
            Row::Wait { stream, awaited } => {
                let [awaited, stream] = [awaited, stream].map(|it| Some(self.number_of(it)));
                self.row("wait", [awaited, None, stream, None]);
            }
            Row::Pool { pool, declared } => match *declared {
                Declared::Named { name, is_region } => {
                    let op = if is_region { "region" } else { "pool" };
                    self.row_with_text(op, [column(pool), None, None, None], ["", "", &name]);
                }
                Declared::Private { parent } => {
                    self.row("private", [column(pool), None, None, column(parent)]);
                }
            },
            Row::Begin { stream, pool } => self.capture_row("begin", stream, pool),
            Row::Finish { stream, pool } => self.capture_row("finish", stream, pool),
            Row::Trim { pool } => self.row("trim", [None, None, None, column(pool)]),
            Row::Sleep { pool } => self.row("sleep", [None, None, None, column(pool)]),
            Row::Wake { pool } => self.row("wake", [None, None, None, column(pool)]),
            Row::Close { pool } => self.row("close", [None, None, None, column(pool)]),
        }
    }

    pub fn end(&mut self) {
        self.row("end", [None, Some(self.peak_requested), None, None]);
    }

    fn use_row(&mut self, op: &str, key: Key, stream: StreamId) {
        // A block of another cache's graph pool is not in this file.
        if let Some(id) = self.live.get(&key).map(|block| block.id) {
            let stream = self.number_of(stream);
            self.row(op, [Some(id), None, Some(stream), None]);
        }
    }

    fn capture_row(&mut self, op: &str, stream: StreamId, pool: PoolNumber) {
        let stream = self.number_of(stream);
        self.row(op, [None, None, Some(stream), column(pool)]);
    }

    #[inline(always)]
    fn number_of(&mut self, stream: StreamId) -> u64 {
        if let Some((_, number)) = self.last_stream.filter(|&(last, _)| last == stream) {
            return number;
        }
        let next = self.streams.len() as u64 % MAX_STREAMS;
        self.last_stream.insert((stream, *self.streams.entry(stream).or_insert(next))).1
    }

    #[inline(always)]
    fn row(&mut self, op: &str, numbers: Numbers) {
        self.begin_row(op, numbers);
        self.text.extend_from_slice(b",,,\n");
    }

    #[inline(always)]
    fn row_with_site(&mut self, op: &str, numbers: Numbers) {
        match self.site {
            None => self.row(op, numbers),
            Some(_) => self.row_with_site_and_name(op, numbers, ""),
        }
    }

    fn row_with_site_and_name(&mut self, op: &str, numbers: Numbers, name: &str) {
        let Some(site) = self.site.take() else {
            return self.row_with_text(op, numbers, ["", "", name]);
        };
        let tag = site.tag.as_deref().unwrap_or_default();
        self.row_with_text(op, numbers, [tag, &site.location.to_string(), name]);
    }

    /// `texts` are the columns `tag`, `site` and `name`.
    fn row_with_text(&mut self, op: &str, numbers: Numbers, texts: [&str; 3]) {
        self.begin_row(op, numbers);
        for text in texts {
            let mut text =
                text[..text.floor_char_boundary(MAX_TEXT)].replace(char::is_control, " ");
            if text.contains([',', '"']) {
                text = format!("\"{}\"", text.replace('"', "\"\""));
            }
            self.text.push(b',');
            self.text.extend_from_slice(text.as_bytes());
        }
        self.text.push(b'\n');
    }

    /// Digits go straight to their place. Formatting them aside costs the writer a third more.
    #[inline(always)]
    fn begin_row(&mut self, op: &str, numbers: Numbers) {
        let start = self.text.len();
        self.text.extend_from_slice(&[b','; LONGEST_START]);
        let (row, mut end) = (&mut self.text[start..], op.len());
        row[..end].copy_from_slice(op.as_bytes());
        for number in numbers {
            end += 1;
            let Some(mut number) = number else { continue };
            let digits = number.checked_ilog10().unwrap_or(0) as usize + 1;
            for digit in row[end..end + digits].iter_mut().rev() {
                *digit = b'0' + (number % 10) as u8;
                number /= 10;
            }
            end += digits;
        }
        self.text.truncate(start + end);
    }
}

/// Pool 0 is left empty.
fn column(pool: PoolNumber) -> Option<u64> {
    (pool != 0).then_some(pool.into())
}
