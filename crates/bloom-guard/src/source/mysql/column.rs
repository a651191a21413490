//! How one column of a key is stored: in the binlog, in a query's result, and as a literal.

use std::{borrow::Cow, fmt};

use serde::Serialize;
use uuid::Uuid;

use super::{
    catalog::Column,
    session::{hex, identifier, literal},
    wire::little_endian,
};
use crate::KeyKind;

/// Where `UUID_TO_BIN(uuid, 1)` takes each of its first eight bytes from.
const SWAP: [usize; 8] = [6, 7, 4, 5, 0, 1, 2, 3];

#[derive(Serialize)]
pub(super) struct KeyColumn {
    pub name: String,
    /// Its place in a row, counted from 0.
    pub place: usize,
    pub storage: Storage,
}

#[derive(Serialize)]
pub(super) enum Storage {
    Integer {
        bits: u32,
        is_signed: bool,
    },
    UuidBytes {
        is_swapped: bool,
    },
    /// MariaDB's own type.
    Uuid,
    UuidText,
    /// The collation is empty for a binary string.
    Text {
        collation: String,
    },
}

/// One part of a stored key.
pub(super) enum StoredPart<'a> {
    Integer(i128),
    Uuid(Uuid),
    Text(Cow<'a, str>),
}

impl Storage {
    /// What the column holds, unless the guard says otherwise.
    pub(super) fn usual_kind(column: &Column) -> KeyKind {
        match &*column.full_type {
            "binary(16)" | "char(36)" | "uuid" => KeyKind::Uuid,
            _ if column.data_type.ends_with("int") => KeyKind::Integer,
            _ => KeyKind::Text,
        }
    }

    /// `None` if the column can't hold that kind of key.
    pub(super) fn new(column: &Column, kind: KeyKind, is_swapped: bool) -> Option<Self> {
        let Column { data_type, full_type, collation, .. } = column;
        let is_signed = !full_type.contains("unsigned");
        let integer = |bits| Self::Integer { bits, is_signed };
        Some(match (kind, &**data_type) {
            (KeyKind::Integer, "tinyint") => integer(8),
            (KeyKind::Integer, "smallint") => integer(16),
            (KeyKind::Integer, "mediumint") => integer(24),
            (KeyKind::Integer, "int") => integer(32),
            (KeyKind::Integer, "bigint") => integer(64),
            (KeyKind::Uuid, _) if matches!(&**full_type, "binary(16)" | "varbinary(16)") => {
                Self::UuidBytes { is_swapped }
            }
            (KeyKind::Uuid, "uuid") => Self::Uuid,
            (KeyKind::Uuid, "char" | "varchar") => Self::UuidText,
            (KeyKind::Text, "char" | "varchar" | "tinytext" | "text" | "binary" | "varbinary") => {
                Self::Text { collation: collation.clone() }
            }
            _ => return None,
        })
    }

    pub(super) fn kind(&self) -> KeyKind {
        match self {
            Self::Integer { .. } => KeyKind::Integer,
            Self::UuidBytes { .. } | Self::Uuid | Self::UuidText => KeyKind::Uuid,
            Self::Text { .. } => KeyKind::Text,
        }
    }

    /// A value of the binlog. `None` if it can equal no key.
    pub(super) fn logged<'a>(&self, bytes: &'a [u8]) -> Option<StoredPart<'a>> {
        match *self {
            Self::Integer { bits, is_signed } => {
                let top = little_endian(bytes) << (64 - bits);
                let spare = 64 - bits;
                Some(StoredPart::Integer(if is_signed {
                    (top as i64 >> spare).into()
                } else {
                    (top >> spare).into()
                }))
            }
            Self::Uuid => padded_uuid(bytes, false),
            Self::Text { ref collation } if collation.starts_with("latin1_") => {
                Some(StoredPart::Text(from_latin1(bytes).into()))
            }
            _ => self.selected(bytes),
        }
    }

    /// A value of a query's result. `None` if it can equal no key.
    pub(super) fn selected<'a>(&self, bytes: &'a [u8]) -> Option<StoredPart<'a>> {
        let text = || str::from_utf8(bytes).ok();
        match self {
            Self::Integer { .. } => text()?.parse().ok().map(StoredPart::Integer),
            Self::UuidBytes { is_swapped } => padded_uuid(bytes, *is_swapped),
            Self::Uuid | Self::UuidText => {
                Uuid::try_parse(text()?.trim_end()).ok().map(StoredPart::Uuid)
            }
            Self::Text { .. } => text().map(|text| StoredPart::Text(text.into())),
        }
    }
}

/// The binlog leaves out the zeros at the end.
fn padded_uuid(bytes: &[u8], is_swapped: bool) -> Option<StoredPart<'static>> {
    let mut stored = [0; 16];
    stored.get_mut(..bytes.len())?.copy_from_slice(bytes);
    let mut uuid = stored;
    if is_swapped {
        SWAP.iter().zip(stored).for_each(|(&from, byte)| uuid[from] = byte);
    }
    Some(StoredPart::Uuid(Uuid::from_bytes(uuid)))
}

impl KeyColumn {
    /// A condition on the table `alias`, for a part that is spelled as in the log.
    pub(super) fn equals(&self, alias: &str, part: &str) -> String {
        let literals = self.literals(part).unwrap_or_else(|| "NULL".into());
        format!("{alias}.{} IN ({literals})", identifier(&self.name))
    }

    fn literals(&self, part: &str) -> Option<String> {
        let uuid = || Uuid::try_parse(part).ok();
        Some(match &self.storage {
            Storage::Integer { .. } => part.parse::<i128>().ok()?.to_string(),
            Storage::UuidBytes { is_swapped } => {
                let uuid = uuid()?.into_bytes();
                let first = if *is_swapped { &SWAP.map(|from| uuid[from]) } else { &uuid[..8] };
                hex(&[first, &uuid[8..]].concat())
            }
            Storage::Uuid => format!("'{}'", uuid()?),
            Storage::UuidText => {
                let usual = uuid()?;
                let plain = uuid()?.simple();
                format!("'{usual}', '{usual:X}', '{plain}', '{plain:X}'")
            }
            Storage::Text { collation } => match collation.split_once('_') {
                // A character that the column can't hold would be an error.
                Some((charset, _)) => {
                    format!("CONVERT({} USING {charset}) COLLATE {collation}", literal(part))
                }
                None => literal(part),
            },
        })
    }
}

/// This matches how a request's key is spelled.
impl fmt::Display for StoredPart<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Integer(number) => number.fmt(f),
            Self::Uuid(uuid) => uuid.fmt(f),
            Self::Text(text) => f.write_str(text),
        }
    }
}

/// What MySQL calls latin1 is Windows-1252, which has these in place of the second range of controls.
fn from_latin1(bytes: &[u8]) -> String {
    const FROM_128: &str = "€\u{81}‚ƒ„…†‡ˆ‰Š‹Œ\u{8d}Ž\u{8f}\u{90}‘’“”•–—˜™š›œ\u{9d}žŸ";
    let special = |byte: u8| FROM_128.chars().nth(byte.checked_sub(128)?.into());
    bytes.iter().map(|byte| special(*byte).unwrap_or(char::from(*byte))).collect()
}
