//! A table's indexes and foreign keys, for advice.

use sqlx::Row;

use super::{
    Session,
    expression::{array, oid_sql},
};
use crate::{Error, source::driver::*};

pub(super) async fn read(connection: &mut Session, key: &KeyColumns) -> Result<Constraints, Error> {
    let table = oid_sql(key);
    let mut constraints = Constraints::default();
    // An expression's columns show only in its parse tree.
    let indexes = format!(
        "SELECT indisunique, array_agg(coalesce(attname::text, '') ORDER BY place) FILTER (WHERE n <> 0)
           FROM pg_index, unnest(indkey[:indnkeyatts - 1] || ARRAY(
                    SELECT m[1]::int2 FROM regexp_matches(indexprs::text, ':varattno ([0-9]+)', 'g') m)
                ) WITH ORDINALITY read (n, place)
           LEFT JOIN pg_attribute ON (attrelid, attnum) = ({table}, n)
          WHERE indrelid = {table} AND indisvalid GROUP BY indexrelid, indisunique"
    );
    for row in connection.select_all(&indexes).await? {
        let columns = row.try_get::<Option<_>, _>(1)?.unwrap_or_default();
        constraints.indexes.push(Index { is_unique: row.try_get(0)?, columns });
    }
    let links = format!(
        "SELECT own.attname::text, relname::text, other.attname::text
           FROM pg_constraint, unnest(conkey, confkey) link (n, m), pg_attribute own, pg_attribute other, pg_class c
          WHERE conrelid = {table} AND contype = 'f' AND conparentid = 0 AND c.oid = confrelid
            AND (own.attrelid, own.attnum, other.attrelid, other.attnum) = (conrelid, n, confrelid, m)"
    );
    for row in connection.select_all(&links).await? {
        let column = row.try_get(0)?;
        let to_table = row.try_get(1)?;
        let to_column = row.try_get(2)?;
        constraints.links.push(Link { column, to_table, to_column });
    }
    Ok(constraints)
}

/// Such an index suggests that the application looks rows up without regard to case.
pub(super) async fn has_index_on_lower_case(
    connection: &mut Session,
    key: &KeyColumns,
) -> Result<bool, Error> {
    let table = oid_sql(key);
    let names = array(&key.columns, "name");
    let sql = format!(
        "SELECT FROM unnest({names}) name, pg_index, pg_get_expr(indexprs, indrelid) expression
          WHERE indrelid = {table} AND (strpos(expression, format('lower(%I)', name)) > 0
                                        OR strpos(expression, format('lower((%I)::text)', name)) > 0)"
    );
    Ok(connection.select(&sql).await?.is_some())
}
