//! A table's indexes and foreign keys, for advice.

use sqlx::SqliteConnection;

use crate::{Error, source::driver::*};

pub(super) async fn read(
    connection: &mut SqliteConnection,
    key: &KeyColumns,
) -> Result<Constraints, Error> {
    // SQLite does not list an expression's columns, so one counts as the key's if its index names that.
    let sql = "SELECT '', true, name FROM pragma_table_info(?1) WHERE pk UNION ALL
               SELECT list.name, \"unique\", coalesce(info.name, (
                          SELECT ?2 FROM sqlite_master WHERE name = list.name
                             AND instr(lower(substr(sql, instr(sql, '('))), lower(?2))), '')
                 FROM pragma_index_list(?1) list, pragma_index_info(list.name) info";
    let query = sqlx::query_as(sql).bind(&key.table).bind(key.columns.last());
    let parts: Vec<(String, bool, String)> = query.fetch_all(&mut *connection).await?;
    let indexes = parts.chunk_by(|a, b| a.0 == b.0).map(|parts| Index {
        is_unique: parts[0].1,
        columns: parts.iter().map(|(.., column)| column.clone()).collect(),
    });

    let sql = r#"SELECT "from", "table", coalesce("to", 'id') FROM pragma_foreign_key_list(?)"#;
    let links = sqlx::query_as(sql).bind(&key.table).fetch_all(connection).await?.into_iter();
    let links = links.map(|(column, to_table, to_column)| Link { column, to_table, to_column });
    Ok(Constraints { indexes: indexes.collect(), links: links.collect() })
}
