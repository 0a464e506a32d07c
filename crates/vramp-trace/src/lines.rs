//! A file's lines, whatever its compression, encoding and line ends.

use std::io::{BufRead, BufReader, ErrorKind, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

use crate::Cause;

pub(crate) const MAX_LINE: usize = 64 << 10;
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

pub(crate) struct Lines<'a> {
    input: BufReader<Box<dyn Read + 'a>>,
    line: Vec<u8>,
    after_carriage_return: bool,
    /// Of the line last asked for.
    pub number: u64,
}

impl<'a> Lines<'a> {
    pub fn new(mut input: impl Read + 'a) -> Result<Self, Cause> {
        let mut magic = Vec::new();
        input.by_ref().take(2).read_to_end(&mut magic).map_err(Cause::Io)?;
        let is_gzip = magic == GZIP_MAGIC;
        let input = std::io::Cursor::new(magic).chain(input);
        let input: Box<dyn Read> =
            if is_gzip { Box::new(MultiGzDecoder::new(input)) } else { Box::new(input) };
        let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(input);
        let input = BufReader::new(Box::new(text) as _);
        Ok(Self { input, line: Vec::new(), after_carriage_return: false, number: 0 })
    }

    /// The next line, without its end.
    pub fn next(&mut self) -> Result<Option<&[u8]>, Cause> {
        self.line.clear();
        self.number += 1;
        loop {
            let bytes = match self.input.fill_buf() {
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                bytes => bytes.map_err(Cause::Io)?,
            };
            if bytes.is_empty() {
                return Ok((!self.line.is_empty()).then_some(&self.line));
            }
            if std::mem::take(&mut self.after_carriage_return) && bytes[0] == b'\n' {
                self.input.consume(1);
                continue;
            }
            let end = bytes.iter().position(|byte| matches!(byte, b'\n' | b'\r'));
            let len = end.unwrap_or(bytes.len());
            self.line.extend_from_slice(&bytes[..len]);
            self.after_carriage_return = bytes.get(len) == Some(&b'\r');
            self.input.consume(len + usize::from(end.is_some()));
            if self.line.len() > MAX_LINE {
                return Err(Cause::LineTooLong);
            }
            if end.is_some() {
                return Ok(Some(&self.line));
            }
        }
    }
}
