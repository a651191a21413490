//! A key as text, and as the bytes that a filter hashes. Snapshots and caches store both.
//!
//! A key of several columns is its parts with `/` between them. Within a part, `~` is written `~0`
//! and `/` is written `~1`, as in a JSON Pointer. The triggers and the scans write the same.

use std::{borrow::Cow, panic::catch_unwind};

use uuid::Uuid;

use super::{Fold, KeyKind, KeyKinds, Part, RowKey};
use crate::Error;

const MAX_PART_BYTES: usize = 1024;

/// A key as the change log has it, before any fold.
pub(crate) fn spell(key: &impl RowKey) -> String {
    join_parts(key.parts().as_ref())
}

pub(crate) fn join_parts(parts: &[impl ToString]) -> String {
    match parts {
        [only] => only.to_string(),
        parts => parts.iter().map(|part| escape(&part.to_string())).collect::<Vec<_>>().join("/"),
    }
}

pub(crate) fn split_parts(spelling: &str, columns: usize) -> Vec<String> {
    if columns == 1 { vec![spelling.into()] } else { spelling.split('/').map(unescape).collect() }
}

fn escape(part: &str) -> String {
    part.replace('~', "~0").replace('/', "~1")
}

fn unescape(part: &str) -> String {
    part.replace("~1", "/").replace("~0", "~")
}

#[derive(Clone, Copy)]
pub(crate) struct FoldPanic;

#[derive(Clone)]
pub(crate) struct KeyFormat {
    pub kinds: KeyKinds,
    pub fold: Fold,
}

impl KeyFormat {
    /// Folds each text part of a key that is spelled as in the log.
    pub(crate) fn folded<'a>(&self, text: &'a str) -> Cow<'a, str> {
        match &*self.kinds {
            _ if self.fold.is_none() => text.into(),
            [KeyKind::Text] => self.fold.apply(0, text),
            [_] => text.into(),
            kinds => {
                let mut parts = split_parts(text, kinds.len());
                for (column, (part, kind)) in parts.iter_mut().zip(kinds).enumerate() {
                    if *kind == KeyKind::Text {
                        *part = self.fold.apply(column, part).into_owned();
                    }
                }
                join_parts(&parts).into()
            }
        }
    }

    /// Like `folded`, for a key from the database. A panic in the user's fold must not end the task that follows.
    pub(crate) fn folded_stored<'a>(&self, text: &'a str) -> Result<Cow<'a, str>, FoldPanic> {
        catch_unwind(|| self.folded(text)).map_err(|_| FoldPanic)
    }

    /// Passes on the filter's bytes for a request's key.
    #[inline]
    pub(crate) fn with_key<T>(&self, key: &impl RowKey, use_bytes: impl FnOnce(&[u8]) -> T) -> T {
        match key.parts().as_ref() {
            [Part::I32(number)] => use_bytes(&i64::from(*number).to_be_bytes()),
            [Part::I64(number)] => use_bytes(&number.to_be_bytes()),
            [Part::U64(number)] => use_bytes(&number.to_be_bytes()),
            [Part::Uuid(uuid)] => use_bytes(uuid.as_bytes()),
            [Part::Text(text)] => use_bytes(self.folded(text).as_bytes()),
            _ => use_bytes(self.folded(&spell(key)).as_bytes()),
        }
    }

    /// Passes on the filter's bytes for a key from the log. Text that does not parse can equal no key.
    pub(crate) fn with_logged(
        &self,
        text: &str,
        use_bytes: impl FnOnce(&[u8]),
    ) -> Result<(), FoldPanic> {
        match self.kinds.as_one() {
            KeyKind::Integer => {
                _ = text.parse::<i128>().map(|key| self.with_key(&(key as u64), use_bytes))
            }
            KeyKind::Uuid => _ = text.parse::<Uuid>().map(|key| self.with_key(&key, use_bytes)),
            KeyKind::Text => use_bytes(self.folded_stored(text)?.as_bytes()),
        }
        Ok(())
    }

    /// Passes on the filter's bytes for a key from a scan, which lacks only the fold.
    #[inline]
    pub(crate) fn with_scanned(
        &self,
        bytes: &[u8],
        use_bytes: impl FnOnce(&[u8]),
    ) -> Result<(), FoldPanic> {
        if self.fold.is_none() || self.kinds.as_one() != KeyKind::Text {
            use_bytes(bytes);
        } else if let Ok(text) = str::from_utf8(bytes) {
            self.with_logged(text, use_bytes)?;
        }
        Ok(())
    }

    /// True if the key is one column, taken as it is.
    #[inline]
    pub(crate) fn is_plain(&self) -> bool {
        self.kinds.len() == 1 && self.fold.is_none()
    }

    pub(crate) fn check_limits(key: &impl RowKey) -> Result<(), Error> {
        key.parts().as_ref().iter().try_for_each(|part| match part {
            Part::Text(text) if text.len() > MAX_PART_BYTES => Err(Error::bad_input(format!(
                "a part of the key is longer than {MAX_PART_BYTES} bytes"
            ))),
            Part::Text(text) if text.contains('\0') => {
                Err(Error::bad_input("a part of the key holds a NUL character"))
            }
            _ => Ok(()),
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const AWKWARD: &str = "[aA/~01]{0,4}";

    proptest! {
        #![proptest_config(crate::seeded(2_000))]

        #[test]
        fn a_spelling_gives_its_parts_back(a in AWKWARD, b in AWKWARD) {
            let text = spell(&(a.clone(), b.clone()));
            prop_assert_eq!(split_parts(&text, 2), [a, b]);
        }

        #[test]
        fn a_fold_sees_each_text_part_alone(a in AWKWARD, b in AWKWARD) {
            let swap = |text: &str| text.replace('/', "0").replace('1', "/");
            let mut fold = Fold::default();
            fold.set_own("swap", swap);
            let format = KeyFormat { kinds: KeyKinds::of::<(String, i64, String)>().unwrap(), fold };
            let folded = spell(&(swap(&a), 1_i64, swap(&b)));
            prop_assert_eq!(format.folded(&spell(&(a, 1_i64, b))).into_owned(), folded);
        }
    }
}
