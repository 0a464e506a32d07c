//! The fields of a row.

use std::io::Read;

use csv::{ReaderBuilder, StringRecord};

/// A reader that takes rows of any length, and the header for a row like any other.
pub(super) fn reader<R: Read>(text: R, delimiter: u8) -> csv::Reader<R> {
    ReaderBuilder::new().delimiter(delimiter).has_headers(false).flexible(true).from_reader(text)
}

#[derive(Default)]
pub(super) struct Fields(pub StringRecord);

impl Fields {
    /// Reads the next row, and says whether there was one.
    pub fn read(&mut self, reader: &mut csv::Reader<impl Read>) -> std::io::Result<bool> {
        let mut record = std::mem::take(&mut self.0).into_byte_record();
        let is_row =
            reader.read_byte_record(&mut record).map_err(|error| match error.into_kind() {
                csv::ErrorKind::Io(error) => error,
                other => unreachable!("a flexible reader of bytes takes any text: {other:?}"),
            })?;
        self.0 = StringRecord::from_byte_record_lossy(record);
        Ok(is_row)
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// How many fields there are up to the last that has something in it.
    pub fn filled(&self) -> usize {
        (0..self.len()).rfind(|&at| !self.get(at).is_empty()).map_or(0, |at| at + 1)
    }

    /// A field without the spaces around it. It is empty if the row is shorter.
    pub fn get(&self, position: usize) -> &str {
        let field = self.0.get(position).unwrap_or_default().trim();
        // `csv` takes a quote that follows a space for text.
        field.strip_prefix('"').and_then(|it| it.strip_suffix('"')).map_or(field, str::trim)
    }
}
