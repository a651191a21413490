//! A key whose type is known only at run time.

use uuid::Uuid;

use super::{ColumnType, KeyKind, KeyKinds, MAX_COLUMNS, Part, Parts, RowKey};

/// The key of any table, for a program that learns its tables from its configuration.
///
/// A `Gate<AnyKey>` asks the database what the key's columns hold, so it can't start during an outage.
///
/// ```no_run
/// # async fn example(url: &str) -> Result<(), bloom_guard::Error> {
/// use bloom_guard::{AnyDatabase, AnyKey, Gate, Verdict};
///
/// let table = AnyDatabase::connect(url).await?.table("projects", "org_id").and_column("slug");
/// let gate = Gate::<AnyKey>::builder(table).start().await?;
/// if let Some(key) = gate.parse_key(&["42", "atlas"]) {
///     println!("absent: {}", gate.check(&key).await == Verdict::Absent);
/// }
/// # Ok(()) }
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct AnyKey {
    kinds: KeyKinds,
    values: [Value; MAX_COLUMNS],
}

#[derive(Debug, Clone, PartialEq, Eq)]
enum Value {
    Integer(i64),
    Uuid(Uuid),
    Text(String),
}

impl AnyKey {
    pub(crate) fn parse(kinds: KeyKinds, texts: &[&str]) -> Option<Self> {
        let mut values = [const { Value::Integer(0) }; MAX_COLUMNS];
        for ((value, kind), &text) in values.iter_mut().zip(&*kinds).zip(texts) {
            *value = match kind {
                KeyKind::Integer if text != "0" && text.starts_with(['+', '-', '0']) => {
                    return None;
                }
                KeyKind::Integer => Value::Integer(text.parse().ok()?),
                KeyKind::Uuid => Value::Uuid(Uuid::try_parse(text).ok().filter(|uuid| {
                    uuid.hyphenated().encode_lower(&mut Uuid::encode_buffer()) == text
                })?),
                KeyKind::Text => Value::Text(text.into()),
            };
        }
        (texts.len() == kinds.len()).then_some(Self { kinds, values })
    }

    /// The text for each column, as a query takes it.
    pub fn texts(&self) -> Vec<String> {
        self.parts().as_ref().iter().map(Part::to_string).collect()
    }
}

impl RowKey for AnyKey {}

impl Parts for AnyKey {
    const TYPES: &'static [ColumnType] = &[];

    fn parts(&self) -> impl AsRef<[Part<'_>]> {
        let parts = self.values.each_ref().map(|value| match value {
            Value::Integer(number) => Part::I64(*number),
            Value::Uuid(uuid) => Part::Uuid(*uuid),
            Value::Text(text) => Part::Text(text),
        });
        FirstParts(parts, self.kinds.len())
    }

    fn kinds(&self) -> KeyKinds {
        self.kinds
    }
}

struct FirstParts<'a>([Part<'a>; MAX_COLUMNS], usize);

impl<'a> AsRef<[Part<'a>]> for FirstParts<'a> {
    fn as_ref(&self) -> &[Part<'a>] {
        &self.0[..self.1]
    }
}
