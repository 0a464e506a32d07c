//! Giving a text the line ends that the `csv` crate needs to count its lines.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, ErrorKind, Read};

/// A text in which every line ends in `\n`, the last one too, and no line is empty.
///
/// `csv` counts only `\n`, and skips empty lines without a word. So `\r\n` and `\r` become `\n`,
/// and an empty line gets a space.
pub(super) struct Text<'a> {
    input: BufReader<Box<dyn Read + 'a>>,
    ready: VecDeque<u8>,
    last: u8,
    /// The file's last byte, once it has been read, if that is no line end.
    pub unended: Option<u8>,
}

impl<'a> Text<'a> {
    pub fn new(input: Box<dyn Read + 'a>) -> Self {
        Self { input: BufReader::new(input), ready: VecDeque::new(), last: b'\n', unended: None }
    }

    /// Puts back a line, to be read again.
    pub fn unread(&mut self, line: &[u8]) {
        line.iter().rev().for_each(|&byte| self.ready.push_front(byte));
    }
}

impl BufRead for Text<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.ready.is_empty() {
            let bytes = match self.input.fill_buf() {
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                Ok([]) if matches!(self.last, b'\r' | b'\n') => break,
                Ok([]) => {
                    self.unended = Some(self.last);
                    b"\n"
                }
                bytes => bytes?,
            };
            let previous = std::mem::replace(&mut self.last, bytes[bytes.len() - 1]);
            self.ready = normalised(previous, bytes).into();
            self.input.consume(self.input.buffer().len());
        }
        self.ready.fill_buf()
    }

    fn consume(&mut self, len: usize) {
        self.ready.consume(len);
    }
}

impl Read for Text<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.fill_buf()?;
        self.ready.read(into)
    }
}

/// `bytes` with the line ends of a [`Text`]. `previous` is the byte before them.
fn normalised(mut previous: u8, bytes: &[u8]) -> Vec<u8> {
    // Most files need no change. Unlike `any`, `fold` compiles to vector instructions.
    let changes = |a, b| (a == b'\r') | (b == b'\r') | (a == b'\n') & (b == b'\n');
    let pairs = bytes.iter().zip(&bytes[1..]);
    if !pairs.fold(changes(previous, bytes[0]), |any, (&a, &b)| any | changes(a, b)) {
        return bytes.to_vec();
    }
    let mut text = Vec::with_capacity(bytes.len());
    for &byte in bytes {
        match (byte, std::mem::replace(&mut previous, byte)) {
            (b'\n', b'\r') => {}
            (b'\r' | b'\n', b'\r' | b'\n') => text.extend(b" \n"),
            (b'\r', _) => text.push(b'\n'),
            _ => text.push(byte),
        }
    }
    text
}
