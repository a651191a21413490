//! Reads all of a table's keys.

use async_trait::async_trait;
use futures_util::TryStreamExt;
use sqlx::{AssertSqlSafe, Row, SqliteConnection};

use super::expression::{is_key, key};
use crate::{Error, KeyKind, KeyKinds, source::driver::*};

pub(super) struct AllKeys {
    pub connection: SqliteConnection,
    pub query: String,
    pub kind: KeyKind,
}

#[async_trait]
impl Keys for AllKeys {
    async fn read(self: Box<Self>, on_key: OnKey<'_>) -> Result<(), Error> {
        let Self { mut connection, query, kind } = *self;
        let mut rows = sqlx::query(AssertSqlSafe(query)).fetch(&mut connection);
        let mut slice = TimeSlice::begin();
        while let Some(row) = rows.try_next().await? {
            match kind {
                KeyKind::Integer => on_key(&row.try_get_unchecked::<i64, _>(0)?.to_be_bytes()),
                KeyKind::Uuid | KeyKind::Text => on_key(row.try_get_unchecked(0)?),
            }
            slice.after_row().await;
        }
        Ok(())
    }
}

pub(super) fn all_keys(tables: &Description, kinds: KeyKinds) -> String {
    let table = tables.guarded.qualified();
    let key = key(&tables.guarded, "");
    format!("SELECT {key} AS key FROM {table} WHERE {}", is_key(kinds.as_one(), &key))
}
