//! The service's reads, behind bloom-guard.

use axum::{Json, Router, routing::get};
use bloom_guard::{
    BloomGuard, Error, Found, Gate, GateBuilder, Loader, MemoryCache, PgLoader, PgTable,
    ReadThrough, RedisCache, SqliteTable,
};

use crate::{
    database::{BY_ID, Database, Product},
    service::Settings,
};

pub type Products = ReadThrough<i64, Product>;

pub fn reads(products: &Products) -> Router {
    Router::new()
        .route("/products/{id}", get(async |Found(product): Found<Product>| Json(product)))
        .layer(BloomGuard::new(products).route("/products/{id}"))
}

pub async fn start(
    database: &Database,
    settings: &Settings,
    prefix: &str,
) -> Result<Products, Error> {
    match database.clone() {
        Database::Postgres(pool) => {
            let gate = Gate::builder(PgTable::new(pool.clone(), "products", "id"));
            with_cache(gate, PgLoader::new(pool, BY_ID), settings, prefix).await
        }
        Database::Sqlite(pool) => {
            let gate = Gate::builder(SqliteTable::new(pool.clone(), "products", "id"));
            let loader = move |id: i64| {
                let pool = pool.clone();
                async move { sqlx::query_as(BY_ID).bind(id).fetch_optional(&pool).await }
            };
            with_cache(gate, loader, settings, prefix).await
        }
    }
}

async fn with_cache(
    mut gate: GateBuilder<i64>,
    loader: impl Loader<i64, Product>,
    settings: &Settings,
    prefix: &str,
) -> Result<Products, Error> {
    if let Some(path) = &settings.snapshot_path {
        gate = gate.snapshot_path(path);
    }
    let gate = gate.max_staleness(settings.max_staleness).start().await?;
    let products = match &settings.redis_url {
        Some(url) => gate.read_through(RedisCache::new(url, &format!("{prefix}:v1"))?, loader),
        None => gate.read_through(MemoryCache::new(64 << 20), loader),
    };
    products.start().await
}
