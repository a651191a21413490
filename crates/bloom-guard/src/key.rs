//! Typed keys, and the one spelling of each that the filter hashes.

use std::fmt;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// What identifies a row: an `i32`, an `i64`, a [`Uuid`], a `String`, or a newtype of one.
///
/// The layer parses a key with its `Deserialize`, as axum's `Path` does.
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
    note = "use `i32`, `i64`, `Uuid` or `String`, or implement `bloom_guard::Key` for your newtype"
)]
pub trait Key: Clone + Send + Sync + 'static {
    /// The key column's type in Rust: `i32`, `i64`, [`Uuid`] or `String`.
    type Column: Canonical;

    /// The value that the key column holds for this key.
    fn column(&self) -> &Self::Column;
}

/// A column type whose values each have one spelling. Its `Display` matches the change log.
#[diagnostic::on_unimplemented(note = "a key column is `i32`, `i64`, `Uuid` or `String`")]
pub trait Canonical: fmt::Display + Send + Sync + 'static {
    const KIND: KeyKind;

    /// The bytes that the filter hashes. Snapshots depend on them.
    fn canonical(&self) -> impl AsRef<[u8]>;
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum KeyKind {
    Integer,
    Uuid,
    Text,
}

impl KeyKind {
    /// Passes on the canonical bytes of a key from the change log. Text that does not parse can
    /// equal no key of this kind.
    pub(crate) fn with_canonical(self, text: &str, use_bytes: impl FnOnce(&[u8])) {
        fn parsed<C: Canonical + std::str::FromStr>(text: &str, use_bytes: impl FnOnce(&[u8])) {
            if let Ok(key) = text.parse::<C>() {
                use_bytes(key.canonical().as_ref());
            }
        }
        match self {
            Self::Integer => parsed::<i64>(text, use_bytes),
            Self::Uuid => parsed::<Uuid>(text, use_bytes),
            Self::Text => use_bytes(text.as_bytes()),
        }
    }
}

impl fmt::Display for KeyKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Integer => "an `i32` or `i64`",
            Self::Uuid => "a `Uuid`",
            Self::Text => "a `String`",
        })
    }
}

macro_rules! key {
    ($type:ty, $kind:ident, |$key:ident| $bytes:expr) => {
        impl Key for $type {
            type Column = Self;

            fn column(&self) -> &Self {
                self
            }
        }

        impl Canonical for $type {
            const KIND: KeyKind = KeyKind::$kind;

            #[inline]
            fn canonical(&self) -> impl AsRef<[u8]> {
                let $key = self;
                $bytes
            }
        }
    };
}

key!(i32, Integer, |key| i64::from(*key).to_be_bytes());
key!(i64, Integer, |key| key.to_be_bytes());
key!(Uuid, Uuid, |key| key.as_bytes());
key!(String, Text, |key| key.as_bytes());
