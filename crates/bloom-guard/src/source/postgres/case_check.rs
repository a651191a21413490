//! Holds `ignore_case` against the server, whose Unicode may be newer than this program's.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use sqlx::Row;

use super::Session;
use crate::{Error, key::fold_case, sync::lock};

/// The server takes 0.3 s to answer, so this keeps each collation's verdict until it restarts.
pub(super) type CaseCheck = Arc<Mutex<HashMap<String, Verdict>>>;

#[derive(Clone)]
pub(super) struct Verdict {
    server_started_at: String,
    unknown_letter: Option<String>,
}

/// A letter that the server lowers in a way that `ignore_case` does not know. `collation` is SQL.
pub(super) async fn unknown_letter(
    connection: &mut Session,
    server_started_at: &str,
    collation: &str,
) -> Result<Option<String>, Error> {
    let kept = lock(&connection.case_check).get(collation).cloned();
    if let Some(kept) = kept.filter(|kept| kept.server_started_at == server_started_at) {
        return Ok(kept.unknown_letter);
    }
    // Only the first two planes have letters with a case, and no ideograph or surrogate has.
    let sql = format!(
        "SELECT chr(n), lower(chr(n) COLLATE {collation})
           FROM generate_series(1, CASE getdatabaseencoding() WHEN 'UTF8' THEN 131071 ELSE 127 END) n
          WHERE CASE WHEN n NOT BETWEEN 13312 AND 40959 AND n NOT BETWEEN 44032 AND 63743
                     THEN lower(chr(n) COLLATE {collation}) COLLATE \"C\" <> chr(n) END"
    );
    let mut verdict = Verdict { server_started_at: server_started_at.into(), unknown_letter: None };
    for row in connection.select_all(&sql).await? {
        let (letter, lower): (&str, &str) = (row.try_get(0)?, row.try_get(1)?);
        if fold_case(letter) != fold_case(lower) {
            verdict.unknown_letter.get_or_insert(letter.into());
        }
    }
    lock(&connection.case_check).insert(collation.into(), verdict.clone());
    Ok(verdict.unknown_letter)
}
