//! The rows of RMM's `logging_resource_adaptor`.

use super::row::{Column, Row};
use crate::live::Live;
use crate::{Cause, Op, Place};

pub(super) fn read(row: &Row, live: &mut Live, place: Place) -> Result<Option<Op>, Cause> {
    let actions = ["allocate", "free", "allocate failure"];
    let Some(action) = actions.into_iter().find(|action| row.op_is(action)) else {
        return Err(row.unknown_op("allocate, free or allocate failure"));
    };
    let (bytes, stream) = (row.number(Column::Bytes)?, row.address(Column::Stream)?);
    if action == "allocate failure" {
        return live.refuse(bytes, stream).map(Some);
    }
    match row.address(Column::Id)? {
        // All empty blocks share the null pointer.
        0 if bytes == 0 => Ok(None),
        pointer if action == "free" => live.free_on(pointer, bytes, stream).map(Some),
        pointer => live.alloc(pointer, bytes, stream, 0, place).map(Some),
    }
}
