//! A fold maps all spellings that the database holds equal to one text. One that is too coarse only
//! lets more keys pass, and one that is too fine gives false 404s.

use std::{
    borrow::Cow,
    fmt,
    panic::{AssertUnwindSafe, RefUnwindSafe},
    sync::{Arc, OnceLock},
};

use crate::Error;

/// A fold keeps no state that a panic could leave half changed.
type Own = Arc<AssertUnwindSafe<Box<dyn Fn(&str) -> String + Send + Sync>>>;

/// A fold for each column, which only the database knows. It is learned once, before the first scan
/// or poll, and the source's cursors change with it.
pub(crate) trait LearnedFold: Send + Sync + RefUnwindSafe {
    /// What each column is folded by.
    fn collations(&self) -> Vec<Option<&str>>;

    fn apply<'a>(&self, column: usize, text: &'a str) -> Cow<'a, str>;
}

#[derive(Clone, Default)]
pub(crate) struct Fold {
    pub ignores_case: bool,
    own: Option<(Arc<str>, Own)>,
    /// Clones share what one of them learns.
    learned: Option<Arc<OnceLock<Arc<dyn LearnedFold>>>>,
}

impl Fold {
    /// Leaves this fold unknown until [`learn`](Self::learn) is called.
    pub(crate) fn wait_for_database(&mut self) {
        self.learned = Some(Arc::default());
    }

    pub(crate) fn learn(&self, fold: impl LearnedFold + 'static) -> Result<(), Error> {
        let fold = Arc::new(fold);
        let known = self.learned.as_ref().map(|slot| slot.get_or_init(|| fold.clone()));
        if known.is_some_and(|known| known.collations() != fold.collations()) {
            return Err(Error::setup(
                "the key's collation has changed since this guard started. Fix: restart the service",
            ));
        }
        Ok(())
    }

    /// While this is false, a key can't be looked up anywhere.
    pub(crate) fn is_known(&self) -> bool {
        self.learned.as_ref().is_none_or(|learned| learned.get().is_some())
    }

    pub(crate) fn set_own(
        &mut self,
        name: &str,
        fold: impl Fn(&str) -> String + Send + Sync + 'static,
    ) {
        self.own = Some((name.into(), Arc::new(AssertUnwindSafe(Box::new(fold)))));
    }

    pub(crate) fn has_own(&self) -> bool {
        self.own.is_some()
    }

    #[inline]
    pub(crate) fn is_none(&self) -> bool {
        !self.ignores_case && self.own.is_none() && self.learned.is_none()
    }

    /// What snapshots and caches record, since another fold would not find their keys.
    pub(crate) fn name(&self) -> Option<String> {
        let (major, minor, _) = char::UNICODE_VERSION;
        let case = self.ignores_case.then(|| format!("case-{major}.{minor}"));
        let own = self.own.as_ref().map(|(name, _)| format!("fold-{name}"));
        case.into_iter().chain(own).reduce(|case, own| format!("{case}+{own}"))
    }

    pub(crate) fn apply<'a>(&self, column: usize, text: &'a str) -> Cow<'a, str> {
        if let Some(learned) = self.learned.as_ref().and_then(|learned| learned.get()) {
            return learned.apply(column, text);
        }
        let text = if self.ignores_case { fold_case(text) } else { text.into() };
        match &self.own {
            Some((_, own)) => (own.0)(&text).into(),
            None => text,
        }
    }
}

impl fmt::Debug for Fold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name().fmt(f)
    }
}

/// Gives the same for a text as for its lower case, under any collation.
///
/// Greek has two forms of sigma. Turkish has an `ı` with no dot. It and Lithuanian add or drop a dot
/// above an `i`, and Lithuanian writes the accents of `Ì`, `Í` and `Ĩ` apart from their letter.
pub(crate) fn fold_case(text: &str) -> Cow<'_, str> {
    if text.is_ascii() {
        let has_upper = text.bytes().any(|byte| byte.is_ascii_uppercase());
        return if has_upper { text.to_ascii_lowercase().into() } else { text.into() };
    }
    let mut folded = String::with_capacity(text.len());
    for letter in text.chars().flat_map(char::to_lowercase) {
        let accent = ['\u{300}', '\u{301}', '\u{303}'].iter().position(|accent| *accent == letter);
        match (letter, accent) {
            ('\u{307}', _) => {}
            ('ς', _) => folded.push('σ'),
            ('ı', _) => folded.push('i'),
            (_, Some(accent)) if folded.ends_with('i') => {
                folded.pop();
                folded.push(['ì', 'í', 'ĩ'][accent]);
            }
            _ => folded.push(letter),
        }
    }
    folded.into()
}
