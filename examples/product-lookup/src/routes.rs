//! The routes that are the same under every protection: the writes.

use axum::{
    Json, Router,
    extract::{Path, State},
    http::{StatusCode, header::LOCATION},
    response::IntoResponse,
    routing::{post, put},
};

use crate::{
    database::{Database, Draft, Product},
    reader::Reader,
    refusal::refusal,
};

type Shared = State<(Database, Reader)>;

pub fn writes(database: &Database, reader: &Reader) -> Router {
    Router::new()
        .route("/products", post(create))
        .route("/products/{id}", put(update).delete(delete))
        .with_state((database.clone(), reader.clone()))
}

async fn create(
    State((database, reader)): Shared,
    Json(draft): Json<Draft>,
) -> Result<impl IntoResponse, StatusCode> {
    let product = database.insert(&draft).await.map_err(refusal)?.ok_or(StatusCode::CONFLICT)?;
    reader.after_write(product.id).await;
    Ok((StatusCode::CREATED, [(LOCATION, format!("/products/{}", product.id))], Json(product)))
}

async fn update(
    State((database, reader)): Shared,
    Path(id): Path<i64>,
    Json(draft): Json<Draft>,
) -> Result<Json<Product>, StatusCode> {
    let product =
        database.update(id, &draft).await.map_err(refusal)?.ok_or(StatusCode::NOT_FOUND)?;
    reader.after_write(id).await;
    Ok(Json(product))
}

async fn delete(
    State((database, reader)): Shared,
    Path(id): Path<i64>,
) -> Result<StatusCode, StatusCode> {
    if !database.delete(id).await.map_err(refusal)? {
        return Err(StatusCode::NOT_FOUND);
    }
    reader.after_write(id).await;
    Ok(StatusCode::NO_CONTENT)
}
