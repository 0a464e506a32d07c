//! Writing plain values in Python's pickle protocol 2.
//!
//! PyTorch's viewer has an unpickler of its own, which knows only some opcodes. These are among them.

use std::io::{Result, Write};

const PROTOCOL_2: &[u8] = b"\x80\x02";
const STOP: &[u8] = b".";
const FALSE: u8 = 0x89;
const TRUE: u8 = 0x88;
const LONG: u8 = 0x8a;
const TEXT: &[u8] = b"X";
const PAIR: &[u8] = b"\x86";
const EMPTY_LIST: &[u8] = b"]";
const APPEND: &[u8] = b"a";
const EMPTY_DICT: &[u8] = b"}";
const SET_ITEM: &[u8] = b"s";

pub(crate) enum Value<'a> {
    Bool(bool),
    Int(u64),
    Text(&'a str),
    Pair(u64, u64),
    /// Its items are made one at a time, so that a million blocks need no second copy.
    List(Box<dyn Iterator<Item = Value<'a>> + 'a>),
    Dict(Vec<(&'a str, Value<'a>)>),
}

impl<'a> Value<'a> {
    pub fn list(items: impl IntoIterator<Item = Self, IntoIter: 'a>) -> Self {
        Self::List(Box::new(items.into_iter()))
    }

    pub fn dump(self, out: &mut impl Write) -> Result<()> {
        out.write_all(PROTOCOL_2)?;
        self.write(out)?;
        out.write_all(STOP)
    }

    fn write(self, out: &mut impl Write) -> Result<()> {
        match self {
            Self::Bool(value) => out.write_all(&[if value { TRUE } else { FALSE }]),
            Self::Int(value) => {
                // It is signed, so the top bit must be clear.
                let len = (u64::BITS - value.leading_zeros()) as u8 / 8 + 1;
                out.write_all(&[LONG, len])?;
                out.write_all(&u128::from(value).to_le_bytes()[..len.into()])
            }
            Self::Text(text) => {
                let len = u32::try_from(text.len()).map_err(std::io::Error::other)?;
                [TEXT, &len.to_le_bytes(), text.as_bytes()]
                    .iter()
                    .try_for_each(|it| out.write_all(it))
            }
            Self::Pair(first, second) => {
                Self::Int(first).write(out)?;
                Self::Int(second).write(out)?;
                out.write_all(PAIR)
            }
            Self::List(mut items) => {
                out.write_all(EMPTY_LIST)?;
                items.try_for_each(|item| item.write(out).and_then(|()| out.write_all(APPEND)))
            }
            Self::Dict(entries) => {
                out.write_all(EMPTY_DICT)?;
                entries.into_iter().try_for_each(|(key, value)| {
                    Self::Text(key).write(out)?;
                    value.write(out)?;
                    out.write_all(SET_ITEM)
                })
            }
        }
    }
}
