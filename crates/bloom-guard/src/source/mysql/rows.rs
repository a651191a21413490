//! Finds the values of a key's columns in an event of rows.
//!
//! This steps over the other columns by their length, and decodes none of them.

use super::{
    column::KeyColumn,
    wire::{counted, little_endian, number, packed},
};
use crate::source::driver::*;

const JSON: u8 = 245;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct RowsFormat {
    pub op: Op,
    /// True if data of no use here precedes the rows, as on MySQL.
    pub has_extra: bool,
    /// True if JSON values may be updated in place.
    pub is_partial: bool,
}

/// How a table's rows are laid out.
pub(super) struct TableMap {
    pub schema: String,
    pub name: String,
    types: Vec<u8>,
    /// They end before the first column of a type that is not known here.
    sizes: Vec<Size>,
}

impl TableMap {
    /// From what follows the table's number in its event. The inner `None` is for a table that nobody
    /// follows.
    pub(super) fn parse(
        mut body: &[u8],
        is_followed: impl Fn(&str, &str) -> bool,
    ) -> Option<Option<Self>> {
        let rest = &mut body;
        let _flags = number(rest, 2)?;
        let [schema, name] = [(); 2].map(|()| {
            let name = String::from_utf8_lossy(counted(rest)?);
            rest.split_off_first().map(|_nul| name)
        });
        let schema = schema?;
        let name = name?;
        if !is_followed(&schema, &name) {
            return Some(None);
        }
        let types = counted(rest)?;
        let mut details = counted(rest)?;
        let sizes = types.iter().map_while(|of_type| size(*of_type, &mut details)).collect();
        Some(Some(Self { schema: schema.into(), name: name.into(), types: types.into(), sizes }))
    }

    pub(super) fn column_count(&self) -> usize {
        self.types.len()
    }
}

/// What a row was like before a change, or after it. It has a value for each part of the key.
pub(super) type Image<'a> = Vec<Value<'a>>;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Value<'a> {
    NotLogged,
    Null,
    Bytes(&'a [u8]),
}

#[derive(Clone, Copy)]
enum Size {
    Fixed(usize),
    /// The value's length precedes it, in this many bytes.
    Prefixed(usize),
}

/// A column that an image has.
struct Field {
    size: Size,
    /// Its place in the key.
    part: Option<usize>,
}

pub(super) struct Rows<'a> {
    data: &'a [u8],
    parts: usize,
    before: Option<Vec<Field>>,
    after: Option<Vec<Field>>,
    /// An update in place of JSON values has a bit for each such column.
    json_columns: Option<usize>,
}

impl<'a> Rows<'a> {
    /// `None` if a column has a type that is not known here.
    pub(super) fn new(
        RowsFormat { op, has_extra, is_partial }: RowsFormat,
        mut data: &'a [u8],
        map: &TableMap,
        key: &[KeyColumn],
    ) -> Option<Self> {
        if has_extra {
            let length = number(&mut data, 2)?.checked_sub(2)?;
            data.split_off(..length as usize)?;
        }
        let columns = packed(&mut data)?;
        let mut fields = || {
            let present = data.split_off(..columns.div_ceil(8))?;
            let field = |place| {
                let part = key.iter().position(|column| column.place == place);
                Some(Field { size: *map.sizes.get(place)?, part })
            };
            (0..columns).filter(|place| has_bit(present, *place)).map(field).collect::<Option<_>>()
        };
        let before = if op == Op::Insert { None } else { Some(fields()?) };
        let after = if op == Op::Delete { None } else { Some(fields()?) };
        let json_columns = is_partial.then(|| map.types.iter().filter(|own| **own == JSON).count());
        Some(Self { data, parts: key.len(), before, after, json_columns })
    }

    pub(super) fn has_more(&self) -> bool {
        !self.data.is_empty()
    }

    /// The next row's two images, of which an insert or a delete has one. `None` if it is malformed.
    pub(super) fn next(&mut self) -> Option<[Option<Image<'a>>; 2]> {
        let unread = self.data.len();
        let data = &mut self.data;
        let before = match &self.before {
            Some(fields) => Some(image(data, fields, self.parts)?),
            None => None,
        };
        if let Some(columns) = self.json_columns
            && *data.split_off_first()? != 0
        {
            data.split_off(..columns.div_ceil(8))?;
        }
        let after = match &self.after {
            Some(fields) => Some(image(data, fields, self.parts)?),
            None => None,
        };
        (data.len() < unread).then_some([before, after])
    }
}

fn image<'a>(data: &mut &'a [u8], fields: &[Field], parts: usize) -> Option<Image<'a>> {
    let nulls = data.split_off(..fields.len().div_ceil(8))?;
    let mut image = vec![Value::NotLogged; parts];
    for (index, Field { size, part }) in fields.iter().enumerate() {
        let value = match *size {
            _ if has_bit(nulls, index) => Value::Null,
            Size::Fixed(length) => Value::Bytes(data.split_off(..length)?),
            Size::Prefixed(prefix) => {
                let length = little_endian(data.split_off(..prefix)?);
                Value::Bytes(data.split_off(..length as usize)?)
            }
        };
        part.iter().for_each(|part| image[*part] = value);
    }
    Some(image)
}

fn has_bit(bits: &[u8], index: usize) -> bool {
    bits[index / 8] >> (index % 8) & 1 == 1
}

/// Takes what the table's map says of a column of this type off `details`.
fn size(of_type: u8, details: &mut &[u8]) -> Option<Size> {
    let mut detail = || details.split_off_first().copied().map(usize::from);
    let text = |is_long: bool| Size::Prefixed(1 + usize::from(is_long));
    // Nine digits take four bytes.
    let decimal = |digits: usize| digits / 9 * 4 + (digits % 9).div_ceil(2);
    Some(match of_type {
        // TINYINT and YEAR, SMALLINT, MEDIUMINT and DATE, INT, BIGINT
        1 | 13 => Size::Fixed(1),
        2 => Size::Fixed(2),
        9 | 10 | 14 => Size::Fixed(3),
        3 => Size::Fixed(4),
        8 => Size::Fixed(8),
        // FLOAT and DOUBLE
        4 | 5 => Size::Fixed(detail()?),
        // TIMESTAMP, DATETIME and TIME, with their fractions of a second
        17 => Size::Fixed(4 + detail()?.div_ceil(2)),
        18 => Size::Fixed(5 + detail()?.div_ceil(2)),
        19 => Size::Fixed(3 + detail()?.div_ceil(2)),
        // BIT
        16 => Size::Fixed(detail()?.div_ceil(8) + detail()?),
        // DECIMAL
        246 => {
            let digits = detail()?;
            let fraction = detail()?;
            Size::Fixed(decimal(digits.checked_sub(fraction)?) + decimal(fraction))
        }
        // VECTOR, JSON, BLOB and TEXT, GEOMETRY
        242 | JSON | 252 | 255 => Size::Prefixed(detail()?),
        // VARCHAR
        15 => text([detail()?, detail()?][1] > 0),
        254 => match [detail()?, detail()?] {
            // ENUM and SET
            [247 | 248, length] => Size::Fixed(length),
            // CHAR. These two bits hold the top of its longest length, inverted.
            [first, _] => text(first & 0x30 != 0x30),
        },
        _ => return None,
    })
}
