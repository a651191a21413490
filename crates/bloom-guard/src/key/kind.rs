//! What a key's columns hold, as far as a database is concerned.

use std::{fmt, ops::Deref};

use serde::{Deserialize, Serialize};

use super::{ColumnType, Parts};

pub(crate) const MAX_COLUMNS: usize = 3;

/// What a key column holds. [`Gate::key_kinds`](crate::Gate::key_kinds) lists them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum KeyKind {
    /// Its key is an `i32`, `i64`, `u32` or `u64`.
    Integer,
    /// Its key is a `Uuid`.
    Uuid,
    /// Its key is a `String`.
    Text,
}

impl fmt::Display for KeyKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Integer => "an integer",
            Self::Uuid => "a `Uuid`",
            Self::Text => "a `String`",
        })
    }
}

/// The kind of each column, in the key's order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub(crate) enum KeyKinds {
    One(KeyKind),
    Two([KeyKind; 2]),
    Three([KeyKind; MAX_COLUMNS]),
}

impl KeyKinds {
    /// `None` for no columns, or too many.
    pub(crate) fn new(kinds: &[KeyKind]) -> Option<Self> {
        match *kinds {
            [a] => Some(Self::One(a)),
            [a, b] => Some(Self::Two([a, b])),
            [a, b, c] => Some(Self::Three([a, b, c])),
            _ => None,
        }
    }

    /// `None` if only the table can say.
    pub(crate) fn of<K: Parts>() -> Option<Self> {
        let mut kinds = [KeyKind::Text; MAX_COLUMNS];
        for (kind, column) in kinds.iter_mut().zip(K::TYPES) {
            *kind = match column {
                ColumnType::I32 | ColumnType::I64 => KeyKind::Integer,
                ColumnType::Uuid => KeyKind::Uuid,
                ColumnType::Text => KeyKind::Text,
            };
        }
        Self::new(&kinds[..K::TYPES.len()])
    }

    /// Sources report a key of several columns as one text.
    pub(crate) fn as_one(self) -> KeyKind {
        if let Self::One(kind) = self { kind } else { KeyKind::Text }
    }
}

impl Deref for KeyKinds {
    type Target = [KeyKind];

    fn deref(&self) -> &[KeyKind] {
        match self {
            Self::One(kind) => std::slice::from_ref(kind),
            Self::Two(kinds) => kinds,
            Self::Three(kinds) => kinds,
        }
    }
}

impl fmt::Display for KeyKinds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kinds = self.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
        if self.len() == 1 { f.write_str(&kinds) } else { write!(f, "({kinds})") }
    }
}
