//! A row's key as SQL.

use crate::{KeyKind, source::driver::*};

/// What the log holds for a row: one column's value as it is, or the text for several. `row` is
/// `OLD.`, `NEW.` or nothing.
pub(super) fn key(watched: &KeyColumns, row: &str) -> String {
    let column = |name: &String| format!("{row}{}", identifier(name));
    match &watched.columns[..] {
        [only] => column(only),
        all => all.iter().map(|name| part(&column(name))).collect::<Vec<_>>().join(" || '/' || "),
    }
}

fn part(column: &str) -> String {
    let groups = [(1, 4), (5, 2), (7, 2), (9, 2), (11, 6)];
    let uuid = groups.map(|(from, bytes)| format!("hex(substr({column}, {from}, {bytes}))"));
    format!(
        "CASE typeof({column}) WHEN 'integer' THEN {column} WHEN 'blob' THEN lower({}) \
         WHEN 'text' THEN replace(replace({column}, '~', '~0'), '/', '~1') END",
        uuid.join(" || '-' || "),
    )
}

/// A column may hold values of any type. Those of another type equal no key.
pub(super) fn is_key(kind: KeyKind, value: &str) -> String {
    match kind {
        KeyKind::Integer => format!("typeof({value}) = 'integer'"),
        KeyKind::Uuid => format!("typeof({value}) = 'blob' AND length({value}) = 16"),
        KeyKind::Text => format!("typeof({value}) = 'text'"),
    }
}
