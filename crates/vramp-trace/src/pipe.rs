//! Refusing a pipe that passes a limit, before its reader has taken gigabytes of memory.
//!
//! A file is checked in a pass of its own, but a pipe can be read only once. So the check runs ahead of
//! the reader, and the bytes between the two wait in a backlog. A snapshot is checked whole. The check of a
//! trace or log stays just ahead of the reader, except while many blocks are live.
//!
//! The check only saves memory. Any trouble of its own ends it, and the reader goes on alone.

use std::cell::RefCell;
use std::io::{self, Cursor, Read, Seek, SeekFrom, Write};
use std::rc::Rc;

use tempfile::SpooledTempFile;

use crate::input::Input;
use crate::limits::{MANY_LIVE_BLOCKS, MAX_LIVE_BLOCKS};
use crate::table::{Census, Table};
use crate::{Cause, Error};

/// When the check runs ahead, and how far.
#[derive(Clone, Copy)]
struct Bounds {
    /// It runs ahead while at least so many blocks are live.
    many_blocks: usize,
    limit_on_blocks: usize,
    /// A longer backlog moves to a temporary file.
    backlog_in_memory: usize,
    /// The check of a trace or log pauses at this length, until the reader has caught up.
    longest_backlog: u64,
}

const BOUNDS: Bounds = Bounds {
    many_blocks: MANY_LIVE_BLOCKS,
    limit_on_blocks: MAX_LIVE_BLOCKS,
    backlog_in_memory: 64 << 20,
    longest_backlog: 4 << 30,
};

/// Gives the pipe's bytes unchanged, or fails with the [`Error`] of the limit.
pub(crate) struct CheckedPipe<'a> {
    backlog: Rc<RefCell<Backlog<'a>>>,
    /// `None` once the check is over.
    census: Option<Census<'a>>,
    bounds: Bounds,
}

struct Backlog<'a> {
    pipe: Box<dyn Read + 'a>,
    /// What the check has read from the pipe. The reader has had it up to `start`.
    bytes: SpooledTempFile,
    start: u64,
    end: u64,
}

/// The pipe as the check reads it.
struct Tee<'a>(Rc<RefCell<Backlog<'a>>>);

impl<'a> CheckedPipe<'a> {
    pub fn new(pipe: impl Read + 'a) -> Result<Self, Error> {
        Self::within(pipe, BOUNDS)
    }

    fn within(pipe: impl Read + 'a, bounds: Bounds) -> Result<Self, Error> {
        let (pipe, bytes) = (Box::new(pipe), SpooledTempFile::new(bounds.backlog_in_memory));
        let backlog = Backlog { pipe, bytes, start: 0, end: 0 };
        let backlog = Rc::new(RefCell::new(backlog));
        let census = match Input::recognise(Tee(backlog.clone())) {
            Ok(Input::Table(text)) => {
                Table::new(text).ok().map(|table| Census::new(table, bounds.limit_on_blocks))
            }
            Ok(Input::Pickle(mut bytes) | Input::Json(mut bytes)) => {
                match io::copy(&mut bytes, &mut io::sink()).map_err(Cause::from) {
                    Err(limit @ Cause::Beyond(_)) => return Err(limit.into()),
                    _ => None,
                }
            }
            Err(_) => None,
        };
        Ok(Self { backlog, census, bounds })
    }

    fn check_ahead(&mut self) -> Result<(), Error> {
        while let Some(census) = &mut self.census {
            let Backlog { start, end, .. } = *self.backlog.borrow();
            let runs_ahead =
                census.live >= self.bounds.many_blocks && end < self.bounds.longest_backlog;
            if start < end && !runs_ahead {
                break;
            }
            if !census.count_row()? {
                self.census = None;
            }
        }
        Ok(())
    }
}

impl Read for CheckedPipe<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.check_ahead().map_err(io::Error::other)?;
        let backlog = &mut *self.backlog.borrow_mut();
        if backlog.start == backlog.end {
            return backlog.pipe.read(into);
        }
        backlog.bytes.seek(SeekFrom::Start(backlog.start))?;
        let len = (&mut backlog.bytes).take(backlog.end - backlog.start).read(into)?;
        backlog.start += len as u64;
        if backlog.start == backlog.end {
            backlog.bytes = SpooledTempFile::new(self.bounds.backlog_in_memory);
            (backlog.start, backlog.end) = (0, 0);
        }
        Ok(len)
    }
}

impl Read for Tee<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let Backlog { pipe, bytes, end, .. } = &mut *self.0.borrow_mut();
        let len = pipe.read(into)?;
        if let Err(error) =
            bytes.seek(SeekFrom::Start(*end)).and_then(|_| bytes.write_all(&into[..len]))
        {
            // There is no room for a temporary file. The reader gets these bytes after the backlog.
            let rest = std::mem::replace(pipe, Box::new(io::empty()));
            *pipe = Box::new(Cursor::new(into[..len].to_vec()).chain(rest));
            return Err(error);
        }
        *end += len as u64;
        Ok(len)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;
    use crate::{Limit, Place, Reader};

    const SMALL: Bounds = Bounds {
        many_blocks: 100,
        limit_on_blocks: 50_000,
        backlog_in_memory: 4096,
        longest_backlog: 1 << 20,
    };

    /// Each of `rounds` allocates so many blocks, and frees them.
    fn trace(rounds: &[usize]) -> String {
        let rows = |op, blocks| String::from_iter((0..blocks).map(|id| format!("{op},{id},8,0\n")));
        let rounds = rounds.iter().map(|&blocks| rows("alloc", blocks) + &rows("free", blocks));
        format!("op,id,bytes,stream\n{}", String::from_iter(rounds))
    }

    /// Checks that the bytes come through unchanged. Returns the longest backlog, and whether it was on disk.
    fn pass_on(text: &str, bounds: Bounds) -> (u64, bool) {
        let mut pipe = CheckedPipe::within(text.as_bytes(), bounds).unwrap();
        let (mut given, mut longest, mut piece) = (Vec::<u8>::new(), (0, false), [0; 1000]);
        while let len @ 1.. = pipe.read(&mut piece).unwrap() {
            given.extend(&piece[..len]);
            let backlog = pipe.backlog.borrow();
            longest = longest.max((backlog.end, backlog.bytes.is_rolled()));
        }
        assert!(given == text.as_bytes());
        longest
    }

    #[test]
    fn few_live_blocks_need_no_long_backlog() {
        let bounds = Bounds { backlog_in_memory: 1 << 20, ..SMALL };
        let (longest, is_on_disk) = pass_on(&trace(&[50; 2000]), bounds);
        assert!(longest < 100_000 && !is_on_disk, "{longest}");
    }

    #[test]
    fn the_backlog_of_many_live_blocks_is_bounded_and_loses_nothing() {
        let (longest, is_on_disk) = pass_on(&trace(&[50, 50_000, 50, 40_000, 30_000]), SMALL);
        assert!((1 << 20..(1 << 20) + 100_000).contains(&longest) && is_on_disk, "{longest}");
    }

    #[test]
    fn one_block_too_many_is_refused_at_its_line_long_before_the_reader_gets_there() {
        let text = trace(&[50_001]);
        let results = Cell::new(0);
        let read = || {
            let reader = Reader::new(CheckedPipe::within(text.as_bytes(), SMALL)?)?;
            reader.inspect(|_| results.update(|it| it + 1)).try_for_each(|op| op.map(drop))
        };
        let error: Error = read().unwrap_err();
        assert!(matches!(error.cause(), Cause::Beyond(Limit::LiveBlocks)), "{error}");
        assert_eq!(error.place(), Some(Place::Line(50_002)));
        assert!(results.get() < 5000, "{results:?}");
    }

    #[test]
    fn a_failure_that_the_check_meets_reaches_the_reader_in_its_place() {
        struct Broken;
        impl Read for Broken {
            fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
                Err(io::Error::other("broken"))
            }
        }
        let (text, mut given) = (trace(&[5000]), String::new());
        let mut pipe = CheckedPipe::within(text.as_bytes().chain(Broken), SMALL).unwrap();
        assert_eq!(pipe.read_to_string(&mut given).unwrap_err().to_string(), "broken");
        assert!(given == text);
    }
}
