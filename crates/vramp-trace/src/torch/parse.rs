//! The dicts of a snapshot, checked and typed.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use crate::document::{Dict, Document, Value};
use crate::limits::MAX_FRAMES;
use crate::{Cause, Frame, Region, Site, Span, State};

pub(super) struct Segment {
    pub device: u64,
    pub addresses: Range<u64>,
    pub stream: u64,
    pub is_expandable: bool,
    /// Only vramp has these two.
    pub is_asleep: bool,
    pub spilled_bytes: u64,
    pub region: Region,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Action {
    Alloc,
    FreeRequested,
    FreeCompleted,
    Refused,
    Reserve { is_expandable: bool },
    Release { is_expandable: bool },
}

#[derive(Clone)]
pub(super) struct Entry {
    pub action: Action,
    /// For a refusal they start at zero.
    pub addresses: Range<u64>,
    pub stream: u64,
    /// The private pool of its memory. Before PyTorch 2.12 only the segments name pools.
    pub pool: Option<Arc<str>>,
    pub site: Option<Site>,
    pub device_free: Option<u64>,
}

impl Entry {
    pub fn size(&self) -> u64 {
        self.addresses.end - self.addresses.start
    }
}

pub(super) struct Parser<'a> {
    document: &'a Document,
    /// By the list that holds them, which a pickle shares between entries.
    stacks: HashMap<Value, Arc<[Frame]>>,
    /// By that list's items, for a pickle that shares only the frames.
    stacks_by_items: HashMap<&'a [Value], Arc<[Frame]>>,
    pool_names: HashMap<(u64, u64), Arc<str>>,
}

impl<'a> Parser<'a> {
    pub fn new(document: &'a Document) -> Self {
        let (stacks, stacks_by_items, pool_names) = Default::default();
        Self { document, stacks, stacks_by_items, pool_names }
    }

    pub fn segment(&mut self, value: Value) -> Result<Segment, Cause> {
        let dict = self.document.dict(value, "segments")?;
        let addresses = range(dict.number("address")?, dict.number("total_size")?)?;
        let (stream, mut end) = (dict.number_or("stream", 0)?, addresses.start);
        let mut spans = Vec::new();
        for &block in dict.list("blocks")? {
            let span = self.block(self.document.dict(block, "blocks")?, end, stream)?;
            end = range(end, span.size)?.end;
            spans.push(span);
        }
        if end != addresses.end {
            return Err(Cause::Contradiction("the segment's blocks do not add up to its size"));
        }
        Ok(Segment {
            device: dict.number_or("device", 0)?,
            is_expandable: dict.get("is_expandable") == Some(Value::Bool(true)),
            is_asleep: dict.get("is_asleep") == Some(Value::Bool(true)),
            spilled_bytes: dict.number_or("spilled_size", 0)?.min(addresses.end - addresses.start),
            region: Region {
                address: addresses.start,
                pool: self.pool(dict, "segment_pool_id")?,
                spans,
            },
            addresses,
            stream,
        })
    }

    /// `None` for the general pool.
    fn pool(&mut self, dict: Dict<'_>, key: &'static str) -> Result<Option<Arc<str>>, Cause> {
        let Some(id) = dict.get(key) else { return Ok(None) };
        let &[graph, user] = self.document.list(id, key)? else {
            return Err(Cause::WrongType { key, expected: "a pair of numbers" });
        };
        let id = (self.document.number(graph, key)?, self.document.number(user, key)?);
        let name = || format!("private pool {id:?}").into();
        Ok((id != (0, 0)).then(|| self.pool_names.entry(id).or_insert_with(name).clone()))
    }

    fn block(&mut self, dict: Dict<'_>, address: u64, stream: u64) -> Result<Span, Cause> {
        let size = dict.number("size")?;
        let (state, requested) = match &**dict.text("state")? {
            "active_allocated" => (State::Live, dict.number_or("requested_size", size)?),
            "active_pending_free" | "active_awaiting_free" => (State::Pending, 0),
            "inactive" => return Ok(Span::free(size, Some(stream))),
            text => {
                let expected = "active_allocated, active_pending_free or inactive";
                return Err(unknown("state", text, expected));
            }
        };
        if requested > size {
            return Err(Cause::Contradiction("a block is shorter than its request"));
        }
        let site = self.site(dict)?;
        Ok(Span { size, requested, state, block: address, stream: Some(stream), site })
    }

    /// `None` for an entry that only marks a moment.
    pub fn entry(&mut self, value: Value) -> Result<Option<Entry>, Cause> {
        let dict = self.document.dict(value, "device_traces")?;
        let action = match &**dict.text("action")? {
            "alloc" => Action::Alloc,
            "free_requested" => Action::FreeRequested,
            "free_completed" => Action::FreeCompleted,
            "oom" => Action::Refused,
            "segment_alloc" => Action::Reserve { is_expandable: false },
            "segment_map" => Action::Reserve { is_expandable: true },
            "segment_free" => Action::Release { is_expandable: false },
            "segment_unmap" => Action::Release { is_expandable: true },
            "snapshot" | "annotate" | "user_defined" => return Ok(None),
            text => return Err(unknown("action", text, "one of PyTorch's, such as alloc")),
        };
        let address = if action == Action::Refused { 0 } else { dict.number("addr")? };
        let has_site = matches!(action, Action::Alloc | Action::Refused);
        Ok(Some(Entry {
            action,
            addresses: range(address, dict.number("size")?)?,
            stream: dict.number("stream")?,
            pool: self.pool(dict, "pool_id")?,
            site: if has_site { self.site(dict)? } else { None },
            device_free: (action == Action::Refused)
                .then(|| dict.number("device_free").ok())
                .flatten(),
        }))
    }

    fn site(&mut self, dict: Dict<'_>) -> Result<Option<Site>, Cause> {
        let tag = dict.text("user_metadata").ok().filter(|tag| !tag.is_empty()).cloned();
        let Some(list) = dict.get("frames") else { return Ok(Site::new(tag, Arc::default())) };
        if !self.stacks.contains_key(&list) {
            let stack = self.stack(self.document.list(list, "frames")?)?;
            self.stacks.insert(list, stack);
        }
        Ok(Site::new(tag, self.stacks[&list].clone()))
    }

    fn stack(&mut self, items: &'a [Value]) -> Result<Arc<[Frame]>, Cause> {
        if !self.stacks_by_items.contains_key(items) {
            let frame = |&frame| read_frame(self.document.dict(frame, "frames")?);
            let frames = items.iter().take(MAX_FRAMES).map(frame).collect::<Result<_, _>>()?;
            self.stacks_by_items.insert(items, frames);
        }
        Ok(self.stacks_by_items[items].clone())
    }
}

fn read_frame(dict: Dict<'_>) -> Result<Frame, Cause> {
    Ok(Frame {
        column: None,
        file: dict.text("filename")?.clone(),
        line: dict.number("line").ok().filter(|&line| line > 0),
        function: dict.text("name").ok().filter(|name| !name.is_empty()).cloned(),
    })
}

fn range(start: u64, size: u64) -> Result<Range<u64>, Cause> {
    let end = start.checked_add(size).ok_or(Cause::Contradiction("memory ends beyond 2^64"))?;
    Ok(start..end)
}

fn unknown(column: &'static str, text: &str, expected: &'static str) -> Cause {
    Cause::UnknownOp { column, text: text.chars().take(40).collect(), expected }
}
