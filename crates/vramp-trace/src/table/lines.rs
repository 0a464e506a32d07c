//! A text's lines, whatever their ends.

use std::io::{BufRead, BufReader, ErrorKind, Read};

use crate::limits::MAX_ROW_BYTES;
use crate::{Cause, Limit};

pub(super) struct Lines<'a> {
    input: BufReader<Box<dyn Read + 'a>>,
    after_carriage_return: bool,
    /// The line last read, without its end.
    pub text: Vec<u8>,
    /// Whether it had one.
    pub is_ended: bool,
    /// Of the line last asked for.
    pub number: u64,
}

impl<'a> Lines<'a> {
    pub fn new(input: Box<dyn Read + 'a>) -> Self {
        let input = BufReader::new(input);
        Self { input, after_carriage_return: false, text: Vec::new(), is_ended: true, number: 0 }
    }

    /// Reads the next line, and says whether there was one.
    pub fn advance(&mut self) -> Result<bool, Cause> {
        self.text.clear();
        self.append()
    }

    /// As `advance`, but it keeps the last line, whose quoted field goes on in this one.
    pub fn join_next(&mut self) -> Result<bool, Cause> {
        self.text.push(b' ');
        self.append()
    }

    fn append(&mut self) -> Result<bool, Cause> {
        let start = self.text.len();
        self.number += 1;
        loop {
            let bytes = match self.input.fill_buf() {
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                bytes => bytes?,
            };
            if bytes.is_empty() {
                self.is_ended &= self.text.len() == start;
                return Ok(self.text.len() > start);
            }
            if std::mem::take(&mut self.after_carriage_return) && bytes[0] == b'\n' {
                self.input.consume(1);
                continue;
            }
            let end = bytes.iter().position(|byte| matches!(byte, b'\n' | b'\r'));
            let len = end.unwrap_or(bytes.len());
            self.text.extend_from_slice(&bytes[..len]);
            self.after_carriage_return = bytes.get(len) == Some(&b'\r');
            self.input.consume(len + usize::from(end.is_some()));
            if self.text.len() > MAX_ROW_BYTES {
                return Err(Limit::RowLength.into());
            }
            if end.is_some() {
                return Ok(true);
            }
        }
    }
}
