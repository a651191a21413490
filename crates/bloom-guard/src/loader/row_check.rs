//! Finds out at the start whether a query's rows fit their type, though the table may be empty.

use std::{any::type_name, panic::AssertUnwindSafe};

use sqlx::{
    AssertSqlSafe, Column, FromRow, PgConnection, TypeInfo,
    postgres::{PgColumn, PgRow, PgTypeInfo, PgTypeKind},
};

use crate::{Error, source::identifier};

/// Decodes a made-up row with these columns. sqlx checks no type of a NULL, so it has values.
pub(super) async fn check<V: for<'r> FromRow<'r, PgRow>>(
    connection: &mut PgConnection,
    columns: &[PgColumn],
) -> Result<(), Error> {
    let field = |column: &PgColumn| {
        let sample = sample(column.type_info()).unwrap_or_else(|| "NULL".into());
        format!("{sample} AS {}", identifier(column.name()))
    };
    let fields: Vec<_> = columns.iter().map(field).collect();
    let query = sqlx::query(AssertSqlSafe(format!("SELECT {}", fields.join(", "))));
    let Ok(row) = query.fetch_one(connection).await else { return Ok(()) };
    let mismatch = match std::panic::catch_unwind(AssertUnwindSafe(|| V::from_row(&row).err())) {
        Ok(Some(error @ sqlx::Error::ColumnNotFound(_))) => error,
        Ok(Some(error @ sqlx::Error::ColumnIndexOutOfBounds { .. })) => error,
        Ok(Some(error)) if error.to_string().contains("mismatched types") => error,
        // The type may refuse these values, and still take the real ones.
        _ => return Ok(()),
    };
    let cause = format!(
        "the loader's rows do not fit `{}`: {mismatch}. Fix: change that field, or the query, as in \
         `SELECT id::bigint`",
        type_name::<V>(),
    );
    Err(Error::setup(cause).caused_by(mismatch))
}

/// A value of the type as SQL, if the type is a common one.
fn sample(of_type: &PgTypeInfo) -> Option<String> {
    let name = of_type.name();
    let text = match name {
        "INT2" | "INT4" | "INT8" | "FLOAT4" | "FLOAT8" | "NUMERIC" | "BOOL" | "TEXT"
        | "VARCHAR" | "BYTEA" | "JSON" | "JSONB" | "INTERVAL" => "1",
        "DATE" | "TIME" | "TIMESTAMP" | "TIMESTAMPTZ" => "2000-01-01 00:00",
        "UUID" => "00000000-0000-0000-0000-000000000001",
        _ => match of_type.kind() {
            PgTypeKind::Array(element) => return Some(format!("ARRAY[{}]", sample(element)?)),
            _ => return None,
        },
    };
    Some(format!("'{text}'::{name}"))
}
