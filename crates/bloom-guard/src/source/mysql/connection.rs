//! A session, with what it has learned of the binlog.

use std::sync::Arc;

use super::{head::HeadReader, session::Session, shared::MySql, stream::Stream};
use crate::{Error, source::deadline::Progress};

pub(crate) struct Connection {
    pub(super) database: MySql,
    pub(super) session: Session,
    pub(super) heads: HeadReader,
    /// Only the connection that makes the shared poll has one.
    pub(super) stream: Option<Stream>,
    pub(super) progress: Arc<Progress>,
}

impl Connection {
    pub(super) async fn open(database: &MySql) -> Result<Self, Error> {
        let mut session = Session::open(&database.address).await?;
        let heads = HeadReader::begin(&mut session).await?;
        Ok(Self {
            database: database.clone(),
            session,
            heads,
            stream: None,
            progress: Arc::default(),
        })
    }
}
