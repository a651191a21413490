//! Checks a guard's tables, and learns their layout.

use super::{
    advice,
    catalog::{Catalog, Column, is_same_column},
    collation,
    column::{KeyColumn, Storage},
    connection::Connection,
    layout::{Layout, TableLayout},
    server::{ServerCheck, grant},
    session::identifier,
};
use crate::{
    Error, Fault, KeyKind, KeyKinds,
    source::{
        Needs,
        tables::{Tables, Watched},
    },
};

/// What the user said of a guard's tables.
#[derive(Debug, Clone)]
pub(super) struct Setup {
    pub tables: Tables,
    pub swaps_uuids: bool,
}

#[derive(Default)]
pub(super) struct Inspection {
    /// It is whole only if there is no fault.
    pub layout: Layout,
    pub faults: Vec<Fault>,
    pub warnings: Vec<Fault>,
}

impl Inspection {
    /// Without `kinds`, each column is taken for what it usually holds.
    pub(super) async fn run(
        connection: &mut Connection,
        setup: &Setup,
        kinds: Option<KeyKinds>,
        needs: Needs,
    ) -> Result<Self, Error> {
        setup.tables.validate()?;
        let (mut this, mut server) = (Self::default(), ServerCheck::default());
        server.run(connection).await?;
        this.take_findings(&mut server);
        let ignores_case = server.ignores_case;
        let mut catalogs = Vec::new();
        for watched in setup.tables.watched(needs) {
            let Some(catalog) = this.read_catalog(connection, watched).await? else {
                return Ok(this);
            };
            server.check_filters(&catalog.schema);
            this.take_findings(&mut server);
            this.check_table(&catalog);
            this.check_cascades(&catalog, watched, needs);
            catalogs.push(catalog);
        }
        let guarded = &setup.tables.guarded;
        let usual =
            |name: &String| catalogs[0].column(name).map(|(_, column)| Storage::usual_kind(column));
        let kinds: Vec<_> = match kinds {
            Some(kinds) if kinds.len() != guarded.columns.len() => {
                let cause = format!("the guard's key is {kinds}, but it follows {guarded}");
                let fix = "give the key a part for each column, and name each further one with `and_column`";
                this.faults.push(Fault::new(cause, fix));
                return Ok(this);
            }
            Some(kinds) => kinds.iter().copied().map(Some).collect(),
            None => guarded.columns.iter().map(usual).collect(),
        };
        let mut tables = Vec::new();
        for (watched, catalog) in setup.tables.watched(needs).zip(&catalogs) {
            let mut column =
                |catalog, name, kind| this.key_column(catalog, name, kind, setup.swaps_uuids);
            let (key, referred_by) = match &watched.referred_by {
                None => {
                    let parts = watched.columns.iter().zip(&kinds);
                    (parts.filter_map(|(name, kind)| column(catalog, name, *kind)).collect(), None)
                }
                Some(referring) => {
                    let key = column(catalog, &watched.columns[0], None);
                    let kind = key.as_ref().map(|key| key.storage.kind());
                    (Vec::from_iter(key), column(&catalogs[0], referring, kind))
                }
            };
            let (schema, name) = (catalog.schema.clone(), catalog.name.clone());
            let column_count = catalog.columns.len() + catalog.hidden_columns;
            tables.push(TableLayout {
                schema,
                name,
                ignores_case,
                column_count,
                key,
                referred_by,
                columns: catalog.columns.iter().map(|column| column.name.clone()).collect(),
                is_key_replaceable: catalog.has_unique_index_without(&watched.columns),
            });
        }
        if needs == Needs::Rows {
            this.warnings.extend(advice::for_read_through(&setup.tables, &catalogs));
        }
        this.warnings.dedup();
        Ok(Self { layout: Layout::new(tables), ..this })
    }

    pub(super) fn unless_faulty(self) -> Result<Self, Error> {
        if self.faults.is_empty() { Ok(self) } else { Err(Fault::as_error(&self.faults)) }
    }

    fn take_findings(&mut self, server: &mut ServerCheck) {
        self.faults.append(&mut server.faults);
        self.warnings.append(&mut server.warnings);
    }

    async fn read_catalog(
        &mut self,
        connection: &mut Connection,
        watched: &Watched,
    ) -> Result<Option<Catalog>, Error> {
        let Some(schema) = watched.schema.as_deref().or(connection.database.address.database())
        else {
            self.faults
                .push(Fault::new("the URL names no database", "end it as in mysql://host/shop"));
            return Ok(None);
        };
        let right = format!("SELECT ON {}.{}", identifier(schema), identifier(&watched.table));
        match Catalog::read(&mut connection.session, schema, &watched.table).await {
            Err(error) if error.is_setup() => {
                let fix =
                    format!("check the table's name, or {}", grant(connection, &right).await?);
                self.faults.push(Fault::new(error.to_string(), fix));
                Ok(None)
            }
            catalog => catalog.map(Some),
        }
    }

    fn check_table(&mut self, Catalog { name, kind, engine, columns, .. }: &Catalog) {
        let table = identifier(name);
        if kind != "BASE TABLE" {
            self.faults
                .push(Fault::new(format!("{table} is of the type {kind}"), "guard a plain table"));
        } else if engine != "InnoDB" {
            let cause = format!(
                "{table} has the engine {engine}, whose rows can be read before they are logged"
            );
            self.faults.push(Fault::new(cause, format!("ALTER TABLE {table} ENGINE=InnoDB")));
        }
        for Column { name, full_type, .. } in columns {
            if ["COMPRESSED*/", "mariadb-5.3 */", "5.5 binary format */"]
                .iter()
                .any(|mark| full_type.ends_with(mark))
            {
                let cause =
                    format!("the guard can't read the binlog's rows past {name} {full_type}");
                self.faults.push(Fault::new(cause, "alter that column to a plain type of today"));
            }
        }
    }

    /// The binlog leaves out what a foreign key does to a row.
    fn check_cascades(&mut self, catalog: &Catalog, watched: &Watched, needs: Needs) {
        let is_generated = |key: &String| {
            catalog.column(key).is_some_and(|(_, column)| column.extra.contains("STORED"))
        };
        for foreign in &catalog.foreign_keys {
            let is_changed = |key: &String| {
                is_generated(key)
                    || foreign.columns.iter().any(|column| is_same_column(column, key))
            };
            let (what, fix) = if foreign.rules.contains("ON UPDATE CASCADE")
                && watched.columns.iter().any(is_changed)
            {
                ("keys", "make that rule RESTRICT")
            } else if needs == Needs::Rows
                && (foreign.rules.contains("CASCADE") || foreign.rules.contains("SET "))
            {
                ("rows", "make that rule RESTRICT, or use a gate without a cache")
            } else {
                continue;
            };
            let (table, sql) = (identifier(&catalog.name), &foreign.sql);
            let cause =
                format!("a cascade changes {what} of {table} without a trace in the binlog: {sql}");
            self.faults.push(Fault::new(cause, fix));
        }
    }

    fn key_column(
        &mut self,
        catalog: &Catalog,
        name: &str,
        kind: Option<KeyKind>,
        swaps_uuids: bool,
    ) -> Option<KeyColumn> {
        let label = format!("{}.{}", identifier(&catalog.name), identifier(name));
        let Some((place, column)) = catalog.column(name) else {
            self.faults.push(Fault::new(format!("there is no column {label}"), "check its name"));
            return None;
        };
        let (usual, Column { full_type, collation, .. }) = (Storage::usual_kind(column), column);
        let kind = kind.unwrap_or(usual);
        let (cause, fix) = match Storage::new(column, kind, swaps_uuids) {
            None if Storage::new(column, usual, swaps_uuids).is_some() => (
                format!("{label} is {full_type}, but the guard's key is {kind}"),
                format!("make the key {usual}"),
            ),
            None => (
                format!("{label} is {full_type}, which is no type for a key"),
                "use a column of integers, uuids or text".into(),
            ),
            Some(_) if column.extra.contains("VIRTUAL") => (
                format!("{label} is virtual, so the binlog may lack it"),
                "make it a STORED column".into(),
            ),
            Some(_)
                if !collation.is_empty()
                    && !collation::is_supported(collation, kind, catalog.flavor) =>
            {
                (
                    format!(
                        "{label} has the collation {collation}, and the guard can't tell which texts that holds equal"
                    ),
                    format!(
                        "give the column one of {}",
                        collation::supported(catalog.flavor).join(", ")
                    ),
                )
            }
            Some(storage) => return Some(KeyColumn { name: column.name.clone(), place, storage }),
        };
        self.faults.push(Fault::new(cause, fix));
        None
    }
}
