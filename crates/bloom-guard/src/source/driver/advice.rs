//! What lets a read-through start, but probably gives it wrong or slow answers. Each database says
//! what indexes and foreign keys its tables have, and this judges them.

use super::{Description, Findings, KeyColumns};

/// The indexes and foreign keys of one table.
#[derive(Default)]
pub(crate) struct Constraints {
    pub indexes: Vec<Index>,
    pub links: Vec<Link>,
}

/// One column of a foreign key.
pub(crate) struct Link {
    pub column: String,
    pub to_table: String,
    pub to_column: String,
}

pub(crate) struct Index {
    pub is_unique: bool,
    /// The columns that it reads, also through an expression. The one that it sorts by comes first.
    pub columns: Vec<String>,
}

impl Description {
    /// `constraints` has those of the guarded table, and then those of the joined ones. `add_index`
    /// gives the SQL that indexes a column.
    pub(crate) fn advise(
        &self,
        constraints: &[Constraints],
        add_index: impl Fn(&KeyColumns) -> String,
        findings: &mut Findings,
    ) {
        let guarded = &self.guarded;
        let own = &constraints[0];
        let is_in_key = |column: &String| guarded.columns.iter().any(|key| is_same(key, column));
        if !own.indexes.iter().any(|index| index.is_unique && index.columns.iter().all(is_in_key)) {
            findings.warn(
                format!(
                    "no unique index covers {guarded}, so rows that share a key would share one cached value"
                ),
                "if a key is unique only within a tenant, add that column to the key with \
                 `and_column`; if it is unique by itself, add a unique index",
            );
        }
        for (joined, other) in self.joined.iter().zip(&constraints[1..]) {
            let Some(column) = &joined.referred_by else {
                self.advise_on_join(joined, own, other, findings);
                continue;
            };
            let mut first_columns = own.indexes.iter().filter_map(|index| index.columns.first());
            if !first_columns.any(|first| is_same(first, column)) {
                let referring = guarded.with_column(column);
                let cause =
                    format!("{referring} has no index, so each change to {joined} costs a scan");
                findings.warn(cause, add_index(&referring));
            }
        }
    }

    /// A joined column is suspect if it is an id, if it holds another table's, or if the guarded table
    /// refers to it.
    fn advise_on_join(
        &self,
        joined: &KeyColumns,
        own: &Constraints,
        other: &Constraints,
        findings: &mut Findings,
    ) {
        let (guarded, KeyColumns { table, columns, .. }) = (&self.guarded, joined);
        let own_holds = own.tables_held_by(guarded);
        let other_holds = other.tables_held_by(joined);
        let refers =
            |link: &&Link| is_same(&link.to_table, table) && is_same(&link.to_column, &columns[0]);
        let referring = own.links.iter().find(refers);
        let is_suspect = *columns == ["id"] || other_holds.len() > 1 || referring.is_some();
        if is_suspect && !own_holds.iter().any(|table| other_holds.contains(table)) {
            findings.warn(
                format!(
                    "the joined {joined} does not seem to hold the keys of {guarded}, so its changes \
                     would refresh the wrong rows"
                ),
                format!(
                    "if the guarded rows point to it, use `refers_to({:?}, {table:?}, {:?})`; if it \
                     does hold their keys, say so with a foreign key",
                    referring.map_or("THEIR_COLUMN", |link| &link.column),
                    columns[0],
                ),
            );
        }
    }
}

impl Constraints {
    /// The key's own table, and those whose keys it is declared to hold.
    fn tables_held_by(&self, key: &KeyColumns) -> Vec<String> {
        let is_of_key = |column: &str| key.columns.last().is_some_and(|last| is_same(last, column));
        let of_key = self.links.iter().filter(|link| is_of_key(&link.column));
        of_key
            .map(|link| &link.to_table)
            .chain([&key.table])
            .map(|name| name.to_lowercase())
            .collect()
    }
}

/// MySQL and SQLite ignore the case of a column's name.
pub(crate) fn is_same(a: &str, b: &str) -> bool {
    a.to_lowercase() == b.to_lowercase()
}
