//! Cutting a line into fields.

pub(super) struct Fields {
    parser: csv_core::Reader,
    text: Vec<u8>,
    ends: Vec<usize>,
    len: usize,
}

impl Fields {
    pub fn new(delimiter: u8) -> Self {
        let parser = csv_core::ReaderBuilder::new().delimiter(delimiter).build();
        Self { parser, text: Vec::new(), ends: Vec::new(), len: 0 }
    }

    /// Returns false if the line ends inside quotes.
    pub fn split(&mut self, line: &[u8]) -> bool {
        let line = String::from_utf8_lossy(line);
        let line = line.as_bytes();
        if self.text.len() <= line.len() {
            self.text.resize(line.len() + 1, 0);
            self.ends.resize(line.len() + 1, 0);
        }
        self.len = 0;
        if line.is_empty() {
            return true;
        }
        self.parser.reset();
        let (_, _, written, fields) = self.parser.read_record(line, &mut self.text, &mut self.ends);
        let (outcome, _, _, last) =
            self.parser.read_record(b"\n", &mut self.text[written..], &mut self.ends[fields..]);
        self.len = fields + last;
        outcome == csv_core::ReadRecordResult::Record
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// How many fields there are up to the last that has something in it.
    pub fn filled(&self) -> usize {
        (0..self.len).rfind(|&at| !self.get(at).is_empty()).map_or(0, |at| at + 1)
    }

    /// A field without the spaces around it. It is empty if the line is shorter.
    pub fn get(&self, position: usize) -> &[u8] {
        let Some(&end) = self.ends[..self.len].get(position) else { return &[] };
        let start = position.checked_sub(1).map_or(0, |previous| self.ends[previous]);
        match trim(&self.text[start..end]) {
            // The parser takes a quote that follows a space for text.
            [b'"', inner @ .., b'"'] => trim(inner),
            field => field,
        }
    }
}

fn trim(field: &[u8]) -> &[u8] {
    str::from_utf8(field).unwrap_or_default().trim().as_bytes()
}
