//! What the program knows of its values: which key, which loader, and which shape. A shared cache
//! keeps the entries of each identity apart.

use std::{env, fs::File, io, sync::LazyLock};

use serde::de::DeserializeOwned;
use tokio::task::spawn_blocking;
use xxhash_rust::xxh3::Xxh3;

use crate::{cache::shape_of, key::KeyFormat, loader::LoaderIdentity};

/// A hash of this program's file, which stands for all that its code does.
static BUILD: LazyLock<u64> = LazyLock::new(|| {
    let mut hasher = Xxh3::new();
    match env::current_exe().and_then(|path| io::copy(&mut File::open(path)?, &mut hasher)) {
        Ok(_) => hasher.digest(),
        Err(cause) => {
            tracing::warn!(
                %cause,
                "the program's file can't be read, so this replica shares its cache with no other. \
                 Fix: set `loader_version`"
            );
            rand::random()
        }
    }
});

pub(super) async fn of<V: DeserializeOwned>(
    format: &KeyFormat,
    loader: LoaderIdentity,
    version: Option<&str>,
) -> String {
    let shape = shape_of::<V>();
    let (loader, type_id) = match loader {
        LoaderIdentity::Query(query) => (query, None),
        LoaderIdentity::Code(name, id) => (name, Some(id)),
    };
    let code = match version {
        Some(version) => format!("version {version}"),
        None if shape.is_some() && type_id.is_none() => String::new(),
        None => {
            let build = spawn_blocking(|| *BUILD).await.unwrap_or_else(|_| rand::random());
            format!("build {build} {type_id:?}")
        }
    };
    let shape = shape.unwrap_or_else(|| std::any::type_name::<V>().into());
    serde_json::json!([format.kinds, format.fold.name(), loader, shape, code]).to_string()
}
