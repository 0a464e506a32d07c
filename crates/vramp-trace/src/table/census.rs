//! Counting a table's live blocks, which needs no memory for them.

use super::Table;
use super::row::Column;
use crate::{Cause, Error, Format, Limit};

pub(crate) struct Census<'a> {
    table: Table<'a>,
    most: usize,
    /// After the rows so far.
    pub live: usize,
}

impl<'a> Census<'a> {
    /// It will fail at the row that makes more than `most` blocks live.
    pub fn new(table: Table<'a>, most: usize) -> Self {
        Self { table, most, live: 0 }
    }

    /// Counts the next row, and says whether there was one. Any other fault than too many blocks ends
    /// the count, and is left for a reader to report.
    pub fn count_row(&mut self) -> Result<bool, Error> {
        let table = &mut self.table;
        if !std::mem::take(&mut table.is_pending) && !table.load().unwrap_or(false) {
            return Ok(false);
        }
        let row = &table.row;
        // RMM logs empty requests, which make no block.
        if row.format == Format::Rmm && row.number(Column::Bytes).is_ok_and(|it| it == 0) {
            return Ok(true);
        }
        self.live += usize::from(row.op_is("alloc") || row.op_is("allocate"));
        self.live = self.live.saturating_sub(row.op_is("free").into());
        if self.live > self.most {
            return Err(Cause::from(Limit::LiveBlocks).at(table.place()));
        }
        Ok(true)
    }

    pub fn count_all(mut self) -> Result<(), Error> {
        while self.count_row()? {}
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Place;

    #[test]
    fn counting_finds_the_row_with_one_live_block_too_many() {
        let trace = "op,id,bytes,stream\nalloc,1,8,0\nfree,1,8,0\nalloc,2,8,0\nALLOC,3,8,0\n";
        let log = "Action,Pointer,Size,Stream\nallocate,0x0,0,0\nallocate failure,0x0,8,0\n\
                   allocate,0x100,8,0\nallocate,0x200,8,0\n";
        for text in [trace, log] {
            let check =
                |most| Census::new(Table::new(Box::new(text.as_bytes()))?, most).count_all();
            assert!(check(2).is_ok());
            assert_eq!(check(1).unwrap_err().place(), Some(Place::Line(5)));
        }
    }
}
