//! A link shortener whose slugs are text, in any script. Scanners guess slugs all day.
//!
//! ```sh
//! DATABASE_URL=postgres://… REDIS_URL=redis://… cargo run -p link-shortener
//! psql "$DATABASE_URL" -c "INSERT INTO links VALUES ('café', 'https://example.com/menu')"
//! curl -i http://127.0.0.1:3000/caf%C3%A9
//! ```

#[cfg(test)]
mod tests;

use std::env;

use anyhow::Context;
use axum::{Router, http::StatusCode, response::Redirect, routing::get};
use bloom_guard::{BloomGuard, Found, Gate, PgLoader, PgTable, ReadThrough, RedisCache};
use sqlx::PgPool;

#[derive(Clone, serde::Serialize, serde::Deserialize, sqlx::FromRow)]
struct Link {
    target: String,
}

async fn links(pool: PgPool, redis_url: &str) -> anyhow::Result<ReadThrough<String, Link>> {
    sqlx::query("CREATE TABLE IF NOT EXISTS links (slug text PRIMARY KEY, target text NOT NULL)")
        .execute(&pool)
        .await?;
    let table = PgTable::new(pool.clone(), "links", "slug");
    table.install().await?;

    let gate = Gate::builder(table).start().await?;
    let loader = PgLoader::new(pool, "SELECT target FROM links WHERE slug = $1");
    Ok(gate.read_through(RedisCache::new(redis_url, "links:v1")?, loader).start().await?)
}

fn app(links: &ReadThrough<String, Link>) -> Router {
    let no_such_link = |slug: &String| (StatusCode::NOT_FOUND, format!("no link is called {slug}"));
    Router::new()
        .route("/{slug}", get(async |Found(link): Found<Link>| Redirect::temporary(&link.target)))
        .route("/health", get(async || "ok"))
        .layer(BloomGuard::new(links).route("/{slug}").not_found(no_such_link))
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let pool = PgPool::connect(&env::var("DATABASE_URL").context("DATABASE_URL")?).await?;
    let links = links(pool, &env::var("REDIS_URL").context("REDIS_URL")?).await?;
    let listener = tokio::net::TcpListener::bind("127.0.0.1:3000").await?;
    Ok(axum::serve(listener, app(&links)).await?)
}
