//! What one event of the binlog means for one guard.

use super::{
    event::Event,
    layout::{Layout, TableLayout},
    rows::{Rows, RowsFormat, TableMap, Value},
};
use crate::{key::join_parts, source::driver::*};

pub(super) struct Change {
    /// The table's index in the layout.
    pub table: usize,
    pub op: Op,
    /// `None` for an update or a delete that was logged without its key.
    pub key: Option<String>,
    /// An update that was logged without a part of its key, which is then taken to be unchanged.
    pub is_key_assumed: bool,
}

impl Event {
    pub(super) fn changes(&self, layout: &Layout) -> Result<Vec<Change>, Loss> {
        let mut changes = Vec::new();
        for (index, table) in layout.tables.iter().enumerate() {
            match self {
                Self::Unreadable(lost) => return Err(*lost),
                Self::Statement(statement) => {
                    statement.ensure_untouched(&table.schema, &table.name)?
                }
                Self::Rows(map, rows) if table.is_named(&map.schema, &map.name) => {
                    let (format, rows) = rows.as_ref().map_err(|lost| *lost)?;
                    read_rows(*format, rows, map, table, |op, key, is_key_assumed| {
                        changes.push(Change { table: index, op, key, is_key_assumed })
                    })?;
                }
                Self::Nothing | Self::Rows(..) => {}
            }
        }
        Ok(changes)
    }
}

fn read_rows(
    format: RowsFormat,
    bytes: &[u8],
    map: &TableMap,
    table: &TableLayout,
    mut push: impl FnMut(Op, Option<String>, bool),
) -> Result<(), Loss> {
    if map.column_count() != table.column_count {
        return Err(Loss::Schema);
    }
    let mut rows = Rows::new(format, bytes, map, &table.key).ok_or(Loss::Unreadable)?;
    // An event has at least one row, even if that takes no bytes and so can't be read.
    loop {
        let [before, after] = rows.next().ok_or(Loss::Unreadable)?;
        let is_key_written = after.iter().flatten().any(|value| *value != Value::NotLogged);
        let is_key_assumed = after.iter().flatten().any(|value| *value == Value::NotLogged);
        let mut push = |op, key| push(op, key, is_key_assumed);
        let old = before.as_ref().map(|before| key_in(table, before, &[]));
        let new = after.map(|after| key_in(table, &after, before.as_deref().unwrap_or_default()));
        match (old, new) {
            (Some(LoggedKey::Is(old)), Some(LoggedKey::Is(new))) if old == new => {
                push(Op::Update, Some(new))
            }
            (Some(_), Some(LoggedKey::NotLogged)) if !is_key_written => push(Op::Update, None),
            (_, Some(LoggedKey::NotLogged)) => return Err(Loss::Unreadable),
            (old, new) => {
                for (op, key) in [(Op::Delete, old), (Op::Insert, new)] {
                    match key {
                        Some(LoggedKey::Is(key)) => push(op, Some(key)),
                        Some(LoggedKey::NotLogged) => push(op, None),
                        Some(LoggedKey::None) | None => {}
                    }
                }
            }
        }
        if !rows.has_more() {
            return Ok(());
        }
    }
}

enum LoggedKey {
    Is(String),
    /// A part is NULL, or can equal no key.
    None,
    NotLogged,
}

/// A part that `image` lacks is as it was `before`.
fn key_in(table: &TableLayout, image: &[Value<'_>], before: &[Value<'_>]) -> LoggedKey {
    let mut parts = Vec::new();
    for (part, column) in table.key.iter().enumerate() {
        let mut values = [image, before].into_iter().filter_map(|image| image.get(part));
        let stored = match values.find(|value| **value != Value::NotLogged) {
            Some(Value::Bytes(bytes)) => column.storage.logged(bytes),
            Some(_) => None,
            None => return LoggedKey::NotLogged,
        };
        let Some(stored) = stored else { return LoggedKey::None };
        parts.push(stored);
    }
    LoggedKey::Is(join_parts(&parts))
}
