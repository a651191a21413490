//! Keys: their types, the one text that stands for each, and folds.

mod any;
mod fold;
mod format;
mod kind;
mod packed;

use std::fmt;

use uuid::Uuid;

pub use self::{any::AnyKey, kind::KeyKind};
pub(crate) use self::{
    fold::{Fold, LearnedFold, fold_case},
    format::{KeyFormat, join_parts, spell, split_parts},
    kind::{KeyKinds, MAX_COLUMNS},
    packed::PackedKeys,
};

/// What identifies a row: an integer of 32 or 64 bits, a [`Uuid`], a `String`, or a newtype of one.
///
/// The layer parses a key with its `Deserialize`, as axum's `Path` does. For a key of several
/// columns, see [`RowKey`].
///
/// ```
/// #[derive(Clone, serde::Deserialize)]
/// struct ProductId(i64);
///
/// impl bloom_guard::Key for ProductId {
///     type Column = i64;
///
///     fn column(&self) -> &i64 {
///         &self.0
///     }
/// }
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a bloom-guard key",
    note = "use `i32`, `i64`, `u32`, `u64`, `Uuid` or `String`, or implement `bloom_guard::Key` for your newtype"
)]
pub trait Key: Clone + Send + Sync + 'static {
    /// The key column's type in Rust: `i32`, `i64`, `u32`, `u64`, [`Uuid`] or `String`.
    #[expect(private_bounds, reason = "the private bound seals it")]
    type Column: Canonical;

    /// The value that the key column holds for this key.
    fn column(&self) -> &Self::Column;
}

/// What a guard looks rows up by: a [`Key`], or a tuple of two or three for a key of several
/// columns, such as `(OrgId, String)`, or an [`AnyKey`]. This trait is sealed.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a bloom-guard key",
    note = "use `i32`, `i64`, `u32`, `u64`, `Uuid`, `String` or a tuple of two or three of them, or implement \
            `bloom_guard::Key` for your newtype"
)]
#[expect(private_bounds, reason = "the private bound seals it")]
pub trait RowKey: Parts {}

pub(crate) trait Parts: Clone + Send + Sync + 'static {
    /// Empty if only the table can say.
    const TYPES: &'static [ColumnType];

    fn parts(&self) -> impl AsRef<[Part<'_>]>;

    fn kinds(&self) -> KeyKinds {
        KeyKinds::of::<Self>().unwrap_or(KeyKinds::One(KeyKind::Text))
    }
}

/// A column type whose values each have one spelling.
#[diagnostic::on_unimplemented(
    note = "a key column is `i32`, `i64`, `u32`, `u64`, `Uuid` or `String`"
)]
pub(crate) trait Canonical: fmt::Display + Send + Sync + 'static {
    const TYPE: ColumnType;

    fn part(&self) -> Part<'_>;
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ColumnType {
    I32,
    I64,
    Uuid,
    Text,
}

/// One column's value.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Part<'a> {
    I32(i32),
    I64(i64),
    U64(u64),
    Uuid(Uuid),
    Text(&'a str),
}

/// This matches the change log.
impl fmt::Display for Part<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::I32(number) => number.fmt(f),
            Self::I64(number) => number.fmt(f),
            Self::U64(number) => number.fmt(f),
            Self::Uuid(uuid) => uuid.fmt(f),
            Self::Text(text) => f.write_str(text),
        }
    }
}

macro_rules! column {
    ($type:ty, $variant:ident, |$key:ident| $value:expr) => {
        impl Key for $type {
            type Column = Self;

            fn column(&self) -> &Self {
                self
            }
        }

        impl Canonical for $type {
            const TYPE: ColumnType = ColumnType::$variant;

            #[inline]
            fn part(&self) -> Part<'_> {
                let $key = self;
                $value
            }
        }
    };
}

column!(i32, I32, |key| Part::I32(*key));
column!(i64, I64, |key| Part::I64(*key));
column!(u32, I64, |key| Part::I64((*key).into()));
column!(u64, I64, |key| Part::U64(*key));
column!(Uuid, Uuid, |key| Part::Uuid(*key));
column!(String, Text, |key| Part::Text(key));

impl<K: Key> RowKey for K {}

impl<K: Key> Parts for K {
    const TYPES: &'static [ColumnType] = &[K::Column::TYPE];

    #[inline]
    fn parts(&self) -> impl AsRef<[Part<'_>]> {
        [self.column().part()]
    }
}

macro_rules! tuple {
    ($($type:ident $index:tt),+) => {
        impl<$($type: Key),+> RowKey for ($($type),+) {}

        impl<$($type: Key),+> Parts for ($($type),+) {
            const TYPES: &'static [ColumnType] = &[$($type::Column::TYPE),+];

            fn parts(&self) -> impl AsRef<[Part<'_>]> {
                [$(self.$index.column().part()),+]
            }
        }
    };
}

tuple!(A 0, B 1);
tuple!(A 0, B 1, C 2);
