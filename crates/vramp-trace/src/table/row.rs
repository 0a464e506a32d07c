//! Finding columns by their names, and reading their values.

use super::fields::Fields;
use crate::{Cause, Format};

const DELIMITERS: [u8; 4] = *b",;\t|";
/// Every format needs the first four columns.
const REQUIRED: usize = 4;
const NAMES: [(Format, &[&str]); 2] = [
    (Format::Trace, &["op", "id", "bytes", "stream", "pool", "tag", "site", "name"]),
    (Format::Rmm, &["Action", "Pointer", "Size", "Stream"]),
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Column {
    Op,
    Id,
    Bytes,
    Stream,
    Pool,
    Tag,
    Site,
    Name,
}

/// The layout that a header gives, and the fields of the line last split.
pub(super) struct Row {
    pub format: Format,
    pub fields: Fields,
    pub width: usize,
    delimiter: u8,
    names: &'static [&'static str],
    positions: Vec<Option<usize>>,
}

impl Row {
    /// `None` if `line` is no header, and an error if it is a faulty one.
    pub fn from_header(line: &[u8]) -> Option<Result<Self, Cause>> {
        let delimiters = DELIMITERS.into_iter().filter(|delimiter| line.contains(delimiter));
        let candidates = delimiters.flat_map(|delimiter| NAMES.map(|names| (delimiter, names)));
        let rows =
            candidates.filter_map(|(it, (format, names))| Self::new(line, it, format, names));
        rows.min_by_key(Result::is_err)
    }

    fn new(
        line: &[u8],
        delimiter: u8,
        format: Format,
        names: &'static [&'static str],
    ) -> Option<Result<Self, Cause>> {
        let mut fields = Fields::new(delimiter);
        fields.split(line);
        let places = |name: &&str| -> Vec<_> {
            let is_named = |&at: &usize| fields.get(at).eq_ignore_ascii_case(name.as_bytes());
            (0..fields.len()).filter(is_named).collect()
        };
        let places: Vec<_> = names.iter().map(places).collect();
        let mut missing = (0..REQUIRED).filter(|&column| places[column].is_empty());
        if let Some(column) = missing.next() {
            return missing.next().is_none().then_some(Err(Cause::MissingColumn(names[column])));
        }
        if let Some(column) = places.iter().position(|places| places.len() > 1) {
            return Some(Err(Cause::RepeatedColumn(names[column])));
        }
        let positions = places.iter().map(|places| places.first().copied()).collect();
        Some(Ok(Self { format, width: fields.len(), delimiter, fields, names, positions }))
    }

    pub fn name(&self, column: Column) -> &'static str {
        self.names[column as usize]
    }

    pub fn position(&self, column: Column) -> Option<usize> {
        *self.positions.get(column as usize)?
    }

    pub fn field(&self, column: Column) -> &[u8] {
        self.position(column).map_or(&[], |position| self.fields.get(position))
    }

    pub fn op_is(&self, op: &str) -> bool {
        self.field(Column::Op).eq_ignore_ascii_case(op.as_bytes())
    }

    /// Whether a line, read alone under this header, would allocate or free.
    pub fn would_be_a_call(&self, line: &[u8]) -> bool {
        let mut fields = Fields::new(self.delimiter);
        // The quote that it may have belongs to another line.
        fields.split(&Vec::from_iter(line.iter().copied().filter(|&byte| byte != b'"')));
        let field = |column| self.position(column).map_or(&[][..], |at| fields.get(at));
        let is_op = |op: &&str| field(Column::Op).eq_ignore_ascii_case(op.as_bytes());
        ["alloc", "allocate", "free"].iter().any(is_op)
            && field(Column::Bytes).first().is_some_and(u8::is_ascii_digit)
    }

    /// Whether its size looks like `1,024` with no quotes, of which a spare column took the end.
    pub fn has_cut_size(&self) -> bool {
        let Some(at) = self.position(Column::Bytes).filter(|_| self.delimiter == b',') else {
            return false;
        };
        let (size, next) = (self.fields.get(at), self.fields.get(at + 1));
        next.len() == 3
            && (1..=3).contains(&size.len())
            && size.iter().chain(next).all(u8::is_ascii_digit)
            && (next[0] == b'0' || self.fields.len() > self.width)
    }

    pub fn text(&self, column: Column) -> Option<String> {
        let field = self.field(column);
        (!field.is_empty()).then(|| String::from_utf8_lossy(field).into())
    }

    /// The start of a field, for a message.
    fn quote(&self, column: Column) -> String {
        String::from_utf8_lossy(self.field(column)).chars().take(40).collect()
    }

    pub fn unknown_op(&self, expected: &'static str) -> Cause {
        let column = self.name(Column::Op);
        match self.field(Column::Op) {
            [] => Cause::MissingField(column),
            _ if self.op_is(column) => Cause::RepeatedHeader,
            _ => Cause::UnknownOp { column, text: self.quote(Column::Op), expected },
        }
    }

    pub fn number(&self, column: Column) -> Result<u64, Cause> {
        let field = self.field(column);
        // Data frames write a column with gaps as floats. Three zeros might be thousands.
        let digits = field.strip_suffix(b".0").or(field.strip_suffix(b".00")).unwrap_or(field);
        parse(digits, 10).or_else(|| exact_exponent(field)).ok_or_else(|| {
            let (column, text) = (self.name(column), self.quote(column));
            let has_exponent = text.contains(['e', 'E']);
            match text.replace(',', ".").parse::<f64>() {
                _ if text.is_empty() => Cause::MissingField(column),
                Ok(_) if has_exponent => Cause::LostDigits { column, text },
                _ => Cause::BadNumber { column, text },
            }
        })
    }

    /// A pointer, as C and C++ print one, or as a number.
    pub fn address(&self, column: Column) -> Result<u64, Cause> {
        let field = self.field(column);
        let address = match field {
            [b'0', b'x' | b'X', digits @ ..] => parse(digits, 16),
            _ if field.eq_ignore_ascii_case(b"(nil)") => Some(0),
            _ => match self.number(column) {
                Err(Cause::BadNumber { .. }) => None,
                outcome => return outcome,
            },
        };
        address.ok_or_else(|| Cause::BadAddress {
            column: self.name(column),
            text: self.quote(column),
        })
    }

    pub fn expect_empty(&self, column: Column) -> Result<(), Cause> {
        match self.field(column) {
            [] => Ok(()),
            _ => Err(Cause::UnexpectedField(self.name(column))),
        }
    }
}

fn parse(digits: &[u8], radix: u32) -> Option<u64> {
    u64::from_str_radix(str::from_utf8(digits).ok()?, radix).ok()
}

/// A number such as `1.024E+03`, if all its digits are written and a float can hold so many.
fn exact_exponent(field: &[u8]) -> Option<u64> {
    let (mantissa, exponent) = str::from_utf8(field).ok()?.split_once(['e', 'E'])?;
    let (first, fraction) = mantissa.split_once(['.', ','])?;
    let (digits, rest) = fraction.split_at_checked(exponent.parse().ok()?)?;
    let is_exact = first.len() + digits.len() <= 15 && rest.bytes().all(|digit| digit == b'0');
    format!("{first}{digits}").parse().ok().filter(|_| is_exact)
}
