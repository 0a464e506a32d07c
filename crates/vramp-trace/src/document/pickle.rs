//! Python's pickle, protocols 2 to 5, as far as it describes plain values.
//!
//! The opcodes that import, call or build objects have no implementation here. The crates that read
//! pickles copy what the memo shares and recurse into what is nested, so they cannot be bounded.

use super::{Document, Value};
use crate::limits::MAX_NESTING;
use crate::{Cause, Error, Limit, Place};

const PROTO: u8 = 0x80;
const FRAME: u8 = 0x95;
const STOP: u8 = b'.';
const MARK: u8 = b'(';
const NONE: u8 = b'N';
const NEWTRUE: u8 = 0x88;
const NEWFALSE: u8 = 0x89;
const BININT: u8 = b'J';
const BININT1: u8 = b'K';
const BININT2: u8 = b'M';
const LONG1: u8 = 0x8a;
const BINFLOAT: u8 = b'G';
const SHORT_BINUNICODE: u8 = 0x8c;
const BINUNICODE: u8 = b'X';
const SHORT_BINBYTES: u8 = b'C';
const BINBYTES: u8 = b'B';
const EMPTY_LIST: u8 = b']';
const EMPTY_TUPLE: u8 = b')';
const EMPTY_DICT: u8 = b'}';
const TUPLE: u8 = b't';
const TUPLE1: u8 = 0x85;
const TUPLE3: u8 = 0x87;
const APPEND: u8 = b'a';
const APPENDS: u8 = b'e';
const SETITEM: u8 = b's';
const SETITEMS: u8 = b'u';
const MEMOIZE: u8 = 0x94;
const BINPUT: u8 = b'q';
const LONG_BINPUT: u8 = b'r';
const BINGET: u8 = b'h';
const LONG_BINGET: u8 = b'j';

const TOO_FEW: Cause = Cause::BadPickle("an opcode lacks its operands");

impl Document {
    pub fn from_pickle(bytes: &[u8]) -> Result<Self, Error> {
        let mut machine = Machine { rest: bytes, ..Machine::default() };
        loop {
            let place = Place::Byte(bytes.len() - machine.rest.len());
            if let Some(root) = machine.step().map_err(|cause| cause.at(place))? {
                return Ok(Self { root, ..machine.document });
            }
        }
    }
}

#[derive(Default)]
struct Machine<'a> {
    rest: &'a [u8],
    document: Document,
    stack: Vec<Value>,
    marks: Vec<usize>,
    memo: Vec<Value>,
}

impl<'a> Machine<'a> {
    /// Runs one opcode, and returns the result if that was the last.
    fn step(&mut self) -> Result<Option<Value>, Cause> {
        match self.unsigned(1)? as u8 {
            STOP if !self.rest.is_empty() => return Err(Cause::BadPickle("more follows its end")),
            STOP => return self.stack.pop().map(Some).ok_or(TOO_FEW),
            PROTO => drop(self.take(1)?),
            FRAME => drop(self.take(8)?),
            MARK if self.marks.len() >= MAX_NESTING.into() => return Err(Limit::Nesting.into()),
            MARK => self.marks.push(self.stack.len()),
            op @ (APPEND | APPENDS | SETITEM | SETITEMS) => self.add_items(op)?,
            op @ (MEMOIZE | BINPUT | LONG_BINPUT) => self.remember(op)?,
            op => {
                let value = self.value(op)?;
                self.document.count(1)?;
                self.stack.push(value);
            }
        }
        Ok(None)
    }

    fn value(&mut self, op: u8) -> Result<Value, Cause> {
        Ok(match op {
            NONE => Value::None,
            NEWTRUE | NEWFALSE => Value::Bool(op == NEWTRUE),
            BININT1 => Value::Small(self.unsigned(1)? as u32),
            BININT2 => Value::Small(self.unsigned(2)? as u32),
            BININT => self.take(4).map(|bytes| self.signed(bytes))?,
            LONG1 => self.counted(1).map(|bytes| self.signed(bytes))?,
            BINFLOAT => self.take(8).map(|_| Value::Other)?,
            SHORT_BINBYTES => self.counted(1).map(|_| Value::Other)?,
            BINBYTES => self.counted(4).map(|_| Value::Other)?,
            SHORT_BINUNICODE | BINUNICODE => {
                let bytes = self.counted(if op == BINUNICODE { 4 } else { 1 })?;
                self.document.add_text(&String::from_utf8_lossy(bytes))?
            }
            EMPTY_LIST | EMPTY_TUPLE => Value::List(self.document.add_container()?),
            EMPTY_DICT => Value::Dict(self.document.add_container()?),
            TUPLE | TUPLE1..=TUPLE3 => {
                let start = self.operands((op != TUPLE).then(|| usize::from(op - TUPLE1) + 1))?;
                let tuple = self.document.add_container()?;
                self.move_into(tuple, start)?;
                Value::List(tuple)
            }
            BINGET | LONG_BINGET => {
                let index = self.unsigned(if op == BINGET { 1 } else { 4 })?;
                *self.memo.get(index).ok_or(Cause::BadPickle("it refers to an unknown value"))?
            }
            _ => return Err(Cause::NotPlainData(op)),
        })
    }

    fn add_items(&mut self, op: u8) -> Result<(), Cause> {
        let start = self.operands(match op {
            APPEND => Some(1),
            SETITEM => Some(2),
            _ => None,
        })?;
        let are_pairs = (self.stack.len() - start).is_multiple_of(2);
        match (op, *self.stack[..start].last().ok_or(TOO_FEW)?) {
            (APPEND | APPENDS, Value::List(list)) => self.move_into(list, start),
            (SETITEM | SETITEMS, Value::Dict(dict)) if are_pairs => self.move_into(dict, start),
            _ => Err(Cause::BadPickle("items do not suit their container")),
        }
    }

    /// Picklers number the memo without gaps, so a wild index cannot make it large.
    fn remember(&mut self, op: u8) -> Result<(), Cause> {
        let index = match op {
            MEMOIZE => self.memo.len(),
            _ => self.unsigned(if op == BINPUT { 1 } else { 4 })?,
        };
        if index > self.memo.len() + 1 {
            return Err(Cause::BadPickle("its memo has a gap"));
        }
        self.document.count(1)?;
        self.memo.resize(self.memo.len().max(index + 1), Value::Other);
        self.memo[index] = *self.stack.last().ok_or(TOO_FEW)?;
        Ok(())
    }

    /// Where the top `count` values start, or else those above the last mark.
    fn operands(&mut self, count: Option<usize>) -> Result<usize, Cause> {
        let start = match count {
            Some(count) => self.stack.len().checked_sub(count),
            None => self.marks.pop(),
        };
        let floor = self.marks.last().copied().unwrap_or(0);
        start.filter(|start| (floor..=self.stack.len()).contains(start)).ok_or(TOO_FEW)
    }

    fn move_into(&mut self, container: u32, start: usize) -> Result<(), Cause> {
        self.document.extend(container, &self.stack[start..])?;
        self.stack.truncate(start);
        Ok(())
    }

    /// Reads little-endian two's complement.
    fn signed(&mut self, bytes: &[u8]) -> Value {
        let (low, high) = bytes.split_at(bytes.len().min(8));
        if bytes.last().is_some_and(|&top| top >= 0x80) || high.iter().any(|&byte| byte != 0) {
            return Value::Other;
        }
        self.document.add_number(little_endian(low))
    }

    fn take(&mut self, len: usize) -> Result<&'a [u8], Cause> {
        self.rest.split_off(..len).ok_or(Cause::CutOff("the pickle has no end"))
    }

    fn unsigned(&mut self, width: usize) -> Result<usize, Cause> {
        self.take(width).map(|bytes| little_endian(bytes) as usize)
    }

    /// The bytes after their count, which is `width` bytes long.
    fn counted(&mut self, width: usize) -> Result<&'a [u8], Cause> {
        self.unsigned(width).and_then(|len| self.take(len))
    }
}

fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte))
}
