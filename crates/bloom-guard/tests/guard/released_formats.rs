//! What the release stored. These fixtures are never written again.

use bloom_guard::{PgLoader, RedisCache};
use xxhash_rust::xxh3::xxh3_64;

use crate::{
    schema::{SCHEMA_1_SQL, SCHEMA_2_SQL},
    *,
};

/// The keys of the released demo: a value for 7, a placeholder for 8 and a lease for 9.
const REDIS: &str = include_str!("../fixtures/version-1.redis");

#[test]
fn the_released_sql_is_as_it_was_released() {
    assert_eq!(xxh3_64(SCHEMA_1_SQL.as_bytes()), 14_684_997_887_058_131_236);
    assert_eq!(xxh3_64(SCHEMA_2_SQL.as_bytes()), 3_510_699_424_606_600_055);
}

/// They do not say which loader they are from, and replicas of the release may still be using them.
#[tokio::test]
async fn the_released_redis_entries_are_misses_and_are_left_alone() {
    let world = World::servers().await;
    let (net, gate) = (world.net(), started(world.builder()).await);
    world.delete(8).await;

    // A cursor is good only in its own database, so the fixture's gets this one's values.
    let head = "SELECT snapshot, epoch, fingerprint FROM bloom_guard.head('{1}', ARRAY['items'::regclass], true)";
    let (snapshot, epoch, fingerprint): (String, String, String) =
        sqlx::query_as(head).fetch_one(&net.postgres.pool()).await.unwrap();
    let sequence: u64 = snapshot.split(':').nth(1).unwrap().parse().unwrap();
    let lineage = xxh3_64(format!("{epoch}\n{fingerprint}").as_bytes());
    let entries = REDIS
        .replace("733:733:", &snapshot)
        .replace(":733}", &format!(":{sequence}}}"))
        .replace("88f02c37-01da-47ae-8eda-c80e3c904c8b postgres", &epoch)
        .replace("16430 -3839059090862672959", &fingerprint)
        .replace("c7c12228c2d39681 00000000000002dd", &format!("{lineage:016x} {sequence:016x}"));
    let client = redis::Client::open(net.redis.url()).unwrap();
    let mut connection = client.get_multiplexed_async_connection().await.unwrap();
    for entry in entries.lines().map(|line| line.split_once(' ').unwrap()) {
        redis::cmd("SET").arg(entry).exec_async(&mut connection).await.unwrap();
    }

    let cache = RedisCache::new(&net.redis.url(), "products:v1").unwrap();
    let read_through = gate.read_through(cache, PgLoader::new(net.pool(), BY_ID));
    let replica: Replica = read_through.cache_deadline(PATIENT).start().await.unwrap();
    assert_name(&replica, 7, "old").await;
    assert_name(&replica, 9, "old").await;
    assert_eq!((name_of(&replica, 8).await, replica.status().lookups()), (None, 3));
    for (key, content) in entries.lines().map(|line| line.split_once(' ').unwrap()) {
        assert_eq!(net.redis.query::<String>(&format!("GET {key}")).await, content);
    }
}
