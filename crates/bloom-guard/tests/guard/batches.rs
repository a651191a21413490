//! `get_many`.

use std::sync::Arc;

use bloom_guard::{ErrorKind, MemoryCache, Outcome, PgLoader, ReadThrough, RedisCache};
use futures_util::future::join_all;
use test_servers::{Postgres, Redis};

use crate::*;

on_each_backend!(
    answers_come_in_the_order_asked_and_are_cached,
    batches_and_single_reads_share_their_loads
);

async fn names(replica: &Replica, ids: &[i64]) -> Vec<Option<String>> {
    let rows = replica.get_many(ids).await.unwrap().into_iter().zip(ids);
    let name = |item: Arc<Item>, id| (item.id == id).then(|| item.name.clone()).unwrap();
    rows.map(|(row, id)| row.unwrap().map(|item| name(item, *id))).collect()
}

async fn on_postgres(world: &World, cache: RedisCache, query: &'static str) -> Replica {
    let loader = PgLoader::new(world.net().pool(), query);
    let read_through = started(world.builder()).await.read_through(cache, loader);
    read_through.cache_deadline(PATIENT).start().await.unwrap()
}

async fn until_all_cached(replica: &Replica, ids: &[i64]) {
    eventually("they all come from the cache", async || {
        let before = replica.status().requests(Outcome::Cache);
        names(replica, ids).await;
        replica.status().requests(Outcome::Cache) - before == ids.len() as u64
    })
    .await;
}

async fn answers_come_in_the_order_asked_and_are_cached(world: World) {
    let replica = world.replica().await;
    world.leave_placeholder(&replica, 8).await;
    world.leave_placeholder(&replica, 9).await;
    world.run("INSERT INTO items VALUES (9, 'back'), (500, 'new')").await;
    let lookups = replica.status().lookups();
    let found = |name: &str| Some(name.to_owned());
    assert_eq!(
        names(&replica, &[500, 3, 777, 8, 9, 3]).await,
        [found("new"), found("old"), None, None, found("back"), found("old")]
    );
    assert_eq!(replica.status().lookups(), lookups + 3);
    until_all_cached(&replica, &[3, 9, 500]).await;
    assert_eq!(names(&replica, &[]).await, []);

    let too_many = replica.get_many(&[1; 501]).await.unwrap_err();
    assert_eq!(too_many.kind(), ErrorKind::BadInput);
    assert!(too_many.to_string().contains("500"), "{too_many}");
}

async fn batches_and_single_reads_share_their_loads(world: World) {
    let replica = world.replica().await;
    world.brake.apply();
    let first = get_later(&replica, 1);
    world.brake.until_holding(1).await;
    let others = async {
        world.brake.until_holding(2).await;
        let second = get_later(&replica, 2);
        tokio::task::yield_now().await;
        world.brake.release();
        second.await.unwrap().unwrap()
    };
    let (batch, second) = tokio::join!(names(&replica, &[1, 2]), others);
    assert!(batch.iter().all(Option::is_some) && second.is_some());
    assert!(first.await.unwrap().unwrap().is_some());
    assert_eq!(replica.status().lookups(), 2);
}

#[tokio::test]
async fn a_cold_page_takes_one_poll_one_read_and_one_query() {
    let settings = ["shared_preload_libraries=pg_stat_statements"];
    let world = World::servers_with(&settings).await;
    let (postgres, redis) = (&world.net().postgres, &world.net().redis);
    world.run("CREATE EXTENSION pg_stat_statements").await;
    let gate = started(world.builder().idle_poll(NEVER)).await;
    let replica =
        gate.read_through(world.net().cache("items"), PgLoader::new(world.net().pool(), BY_ID));
    let replica: Replica = replica.cache_deadline(PATIENT).start().await.unwrap();
    world.leave_placeholder(&replica, 8).await;
    let lookups = replica.status().lookups();
    let ids: Vec<i64> = (1..=50).chain(1000..1020).collect();
    let calls = async |text: &str| {
        let sql = format!(
            "SELECT coalesce(sum(calls), 0)::int8 FROM pg_stat_statements WHERE query LIKE '%{text}%'"
        );
        postgres.number(&sql).await
    };
    let reads_of_entries = async || {
        let log: Vec<Vec<redis::Value>> = redis.query("SLOWLOG GET 1000").await;
        let commands = log.iter().map(|entry| format!("{:?}", entry[3]));
        // A script's own commands have no client's address.
        let own =
            commands.zip(&log).filter(|(_, entry)| format!("{:?}", entry[4]).contains("127.0.0.1"));
        own.filter(|(command, _)| command.contains("MGET") && command.contains("}:")).count()
    };

    world.run("SELECT pg_stat_statements_reset()").await;
    redis.run("CONFIG SET slowlog-log-slower-than 0 slowlog-max-len 1000").await;
    assert_eq!(names(&replica, &ids).await.iter().flatten().count(), 49);
    assert_eq!(calls("FROM items").await, 1);
    assert_eq!(reads_of_entries().await, 1);
    // A placeholder's wait may ask for one more, which nobody then waits for.
    assert!((1..=2).contains(&calls("bloom_guard.follow").await));
    until_all_cached(&replica, &ids[8..50]).await;
    assert_eq!(replica.status().lookups(), lookups + 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn forty_cold_pages_at_once_are_forty_lookups_and_none_is_shed() {
    let world = World::servers().await;
    world.insert_range(101, 2000).await;
    let replica = on_postgres(&world, world.net().cache("items"), BY_ID).await;
    let ids: Vec<i64> = (1..=2000).collect();
    let pages = join_all(ids.chunks(50).map(|page| names(&replica, page))).await;
    assert_eq!(pages.iter().flatten().flatten().count(), 2000);
    assert_eq!(replica.status().lookups(), 40);
}

#[tokio::test]
async fn a_cluster_serves_a_batch_from_all_its_shards() {
    let (world, nodes) = tokio::join!(World::servers(), Redis::start_cluster(String::new));
    let cache = RedisCache::cluster(nodes.iter().map(Redis::url), "items").unwrap();
    let replica = on_postgres(&world, cache, BY_ID).await;
    let ids: Vec<i64> = (1..=100).rev().collect();
    until_all_cached(&replica, &ids).await;
    assert_eq!(replica.status().lookups(), 1);
}

#[tokio::test]
async fn a_batch_that_a_change_overtook_is_not_stored_and_a_late_one_is() {
    let world = World::servers().await;
    let gate =
        started(world.builder().lookup_deadline(std::time::Duration::from_millis(500))).await;
    let (pool, brake) = (world.net().pool(), world.brake.clone());
    let load_many = move |ids: Vec<i64>| {
        let (pool, brake) = (pool.clone(), brake.clone());
        async move {
            let sql =
                "SELECT id, name FROM items WHERE id = ANY ($1) ORDER BY array_position($1, id)";
            let rows: Vec<Item> = sqlx::query_as(sql).bind(ids).fetch_all(&pool).await?;
            brake.pass().await;
            Ok::<_, sqlx::Error>(rows.into_iter().map(Some).collect())
        }
    };
    let replica = world.read_through(&gate, BY_ID).load_many(load_many).start().await.unwrap();
    world.brake.apply();
    let late = replica.get_many(&[1, 2, 3]).await.unwrap();
    assert!(late.iter().all(|row| row.as_ref().unwrap_err().kind() == ErrorKind::Unavailable));
    world.rename(2, "new").await;
    replica.catch_up().await.unwrap();
    world.brake.release();
    eventually("the late rows are stored", async || {
        let stem = world.net().redis.stem("items").await;
        let entry: Option<String> = world.net().redis.query(&format!("GET {stem}:3")).await;
        entry.is_some_and(|entry| entry.contains("old"))
    })
    .await;
    assert_eq!(
        names(&replica, &[1, 2, 3]).await,
        ["old", "new", "old"].map(|name| Some(name.into()))
    );
    assert_eq!(replica.status().lookups(), 2);

    // This `load_many` leaves out absent rows, and so would give each key another's.
    world.delete(4).await;
    let short = replica.get_many(&[4, 5]).await.unwrap().remove(0).unwrap_err();
    assert!(short.to_string().contains("1 answers for 2 keys"), "{short}");
}

#[tokio::test]
async fn a_query_that_cannot_be_rewritten_is_run_for_each_key() {
    let world = World::servers().await;
    for (prefix, query) in [
        ("quoted", "SELECT id, $$it's $1$$ AS name FROM items WHERE id = $1"),
        (
            "writing",
            "WITH read AS (UPDATE items SET id = id WHERE false) SELECT * FROM items WHERE id = $1",
        ),
    ] {
        let replica = on_postgres(&world, world.net().cache(prefix), query).await;
        assert_eq!(
            names(&replica, &[2, 1]).await,
            [name_of(&replica, 2).await, name_of(&replica, 1).await]
        );
    }
}

#[tokio::test]
async fn a_bad_key_or_a_bad_row_fails_no_other() {
    let postgres = Postgres::start().await;
    postgres.run("CREATE DATABASE latin TEMPLATE template0 ENCODING LATIN1 LOCALE 'C'").await;
    let pool = postgres.pool_on("latin");
    let schema = "CREATE TABLE links (slug text PRIMARY KEY, url text);
                  INSERT INTO links SELECT n::text, nullif(n, 3)::text FROM generate_series(1, 5000) n";
    sqlx::raw_sql(schema).execute(&pool).await.unwrap();
    let table = bloom_guard::PgTable::new(pool.clone(), "links", "slug");
    table.install().await.unwrap();
    // A full filter lets every key through to the loader.
    let gate = started(builder(table).max_filter_bytes(64)).await;
    let loader = PgLoader::new(pool, "SELECT url FROM links WHERE slug = $1");
    let links: ReadThrough<String, (String,)> =
        gate.read_through(MemoryCache::new(1 << 20), loader).start().await.unwrap();
    let outcomes = async |keys: &[&str]| {
        let keys: Vec<String> = keys.iter().map(ToString::to_string).collect();
        let rows = links.get_many(&keys).await.unwrap().into_iter();
        rows.map(|row| row.map(|row| row.is_some()).map_err(|error| error.kind()))
            .collect::<Vec<_>>()
    };
    let (bad, failed) = (Err(ErrorKind::BadInput), Err(ErrorKind::Loader));
    let long = "x".repeat(1025);
    assert_eq!(
        outcomes(&["1", "a\0b", &long, "3", "none"]).await,
        [Ok(true), bad, bad, failed, Ok(false)]
    );
    assert_eq!(outcomes(&["日本", "2"]).await, [failed, Ok(true)]);
    links.gate().set_mode(bloom_guard::Mode::Shadow);
    assert_eq!(outcomes(&["a\0b", "4"]).await, [bad, Ok(true)]);
}

#[tokio::test]
async fn an_error_in_one_rows_query_fails_no_other() {
    let world = World::servers().await;
    let query =
        "SELECT id, (SELECT name FROM generate_series(1, id)) AS name FROM items WHERE id = $1";
    let replica = on_postgres(&world, world.net().cache("items"), query).await;
    let rows = replica.get_many(&[1, 2]).await.unwrap();
    assert_eq!(rows.iter().map(Result::is_ok).collect::<Vec<_>>(), [true, false]);
}

#[tokio::test(start_paused = true)]
async fn a_slow_loader_of_single_keys_answers_those_it_has_time_for() {
    let table = bloom_guard::MemoryTable::new("items");
    (0..500_i64).for_each(|id| table.insert(id, ()));
    let gate = started(bloom_guard::Gate::builder(table)).await;
    let loader = async |id: i64| {
        tokio::time::sleep(std::time::Duration::from_millis(50)).await;
        Ok::<_, std::io::Error>(Some(id))
    };
    let items = gate.read_through(MemoryCache::new(1 << 20), loader).start().await.unwrap();
    let ids: Vec<i64> = (0..500).collect();
    let (rows, first, last) = tokio::join!(items.get_many(&ids), items.get(&0), items.get(&499));
    assert!(first.is_ok() && last.is_ok());
    let answered = rows.unwrap().iter().filter(|row| row.is_ok()).count();
    assert!((100..500).contains(&answered), "{answered}");
}
