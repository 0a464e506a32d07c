//! Cutting lines into the four columns that a header names.

use crate::Cause;

const DELIMITERS: [u8; 4] = *b",;\t|";

#[derive(Clone, Copy)]
pub(crate) enum Column {
    Op,
    Id,
    Bytes,
    Stream,
}

impl Column {
    const ALL: [Self; 4] = [Self::Op, Self::Id, Self::Bytes, Self::Stream];

    pub fn name(self) -> &'static str {
        ["op", "id", "bytes", "stream"][self as usize]
    }
}

/// The layout that a header gives, and the fields of the line last loaded.
pub(crate) struct Table {
    parser: csv_core::Reader,
    positions: [usize; 4],
    width: usize,
    text: Vec<u8>,
    ends: Vec<usize>,
}

impl Table {
    /// `None` if `line` is not a header.
    pub fn from_header(line: &[u8]) -> Result<Option<Self>, Cause> {
        for delimiter in DELIMITERS.into_iter().filter(|delimiter| line.contains(delimiter)) {
            let parser = csv_core::ReaderBuilder::new().delimiter(delimiter).build();
            let mut table =
                Self { parser, positions: [0; 4], width: 0, text: vec![], ends: vec![] };
            table.split(line);
            table.width = table.ends.len();
            let matches = Column::ALL.map(|column| {
                let is_named =
                    |&at: &usize| table.at(at).eq_ignore_ascii_case(column.name().as_bytes());
                (0..table.width).filter(is_named).collect::<Vec<_>>()
            });
            if matches.iter().any(Vec::is_empty) {
                continue;
            }
            if let Some(repeated) = matches.iter().position(|positions| positions.len() > 1) {
                return Err(Cause::RepeatedColumn(Column::ALL[repeated].name()));
            }
            table.positions = matches.map(|positions| positions[0]);
            return Ok(Some(table));
        }
        Ok(None)
    }

    /// Loads a row, and says whether it has anything in it.
    pub fn load(&mut self, line: &[u8]) -> Result<bool, Cause> {
        self.split(line);
        let found =
            (0..self.ends.len()).rfind(|&at| !self.at(at).is_empty()).map_or(0, |at| at + 1);
        if found > self.width {
            return Err(Cause::TooManyFields { found, expected: self.width });
        }
        Ok(found > 0)
    }

    pub fn field(&self, column: Column) -> &[u8] {
        self.at(self.positions[column as usize])
    }

    /// The start of a field, for a message.
    pub fn quote(&self, column: Column) -> String {
        String::from_utf8_lossy(self.field(column)).chars().take(40).collect()
    }

    pub fn number(&self, column: Column) -> Result<u64, Cause> {
        let field = self.field(column);
        if field.is_empty() {
            return Err(Cause::MissingField(column.name()));
        }
        // Data frames write a column with gaps as floats. Three zeros might be thousands.
        let digits = field.strip_suffix(b".0").or(field.strip_suffix(b".00")).unwrap_or(field);
        let number = str::from_utf8(digits).ok().and_then(|digits| digits.parse().ok());
        number.ok_or_else(|| Cause::BadNumber { column: column.name(), text: self.quote(column) })
    }

    pub fn expect_empty(&self, column: Column) -> Result<(), Cause> {
        if self.field(column).is_empty() {
            Ok(())
        } else {
            Err(Cause::UnexpectedField(column.name()))
        }
    }

    fn at(&self, position: usize) -> &[u8] {
        let Some(&end) = self.ends.get(position) else { return &[] };
        let start = position.checked_sub(1).map_or(0, |previous| self.ends[previous]);
        self.text[start..end].trim_ascii()
    }

    fn split(&mut self, line: &[u8]) {
        self.text.resize(line.len() + 1, 0);
        self.ends.resize(line.len() + 1, 0);
        self.parser.reset();
        let (_, _, written, mut fields) =
            self.parser.read_record(line, &mut self.text, &mut self.ends);
        // Empty input tells the parser that the last field has ended.
        fields +=
            self.parser.read_record(&[], &mut self.text[written..], &mut self.ends[fields..]).3;
        self.ends.truncate(fields);
    }
}
