-- Every id that the log may hold, also those of triggers whose source is forgotten.
CREATE OR REPLACE FUNCTION bloom_guard.logged_sources() RETURNS int[] LANGUAGE sql STABLE AS $$
    SELECT ARRAY(SELECT generate_series((SELECT min(source) FROM bloom_guard.log),
                                        (SELECT max(source) FROM bloom_guard.log)))
$$;

CREATE OR REPLACE FUNCTION bloom_guard.renew_epoch() RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET lock_timeout = '1s' AS $$
DECLARE
    pruned_at timestamptz;
BEGIN
    IF bloom_guard.current_epoch() IS NOT NULL THEN
        RETURN;
    END IF;
    PERFORM pg_advisory_xact_lock(hashtextextended('bloom_guard.epoch', 0));
    IF bloom_guard.current_epoch() IS NULL THEN
        -- A dump from another cluster brings a horizon, and log rows, from the future.
        DELETE FROM bloom_guard.epoch WHERE only_row RETURNING next_horizon_at INTO pruned_at;
        DELETE FROM bloom_guard.log WHERE source = ANY (ARRAY(SELECT unnest(bloom_guard.logged_sources())))
                                      AND xid >= pg_snapshot_xmax(pg_current_snapshot());
        INSERT INTO bloom_guard.epoch (file, next_horizon_at, prepared)
        SELECT pg_relation_filepath('bloom_guard.epoch'), coalesce(pruned_at, pg_postmaster_start_time()), array_agg(x)
          FROM pg_snapshot_xip(pg_current_snapshot()) x
         WHERE x::xid IN (SELECT transaction FROM pg_prepared_xacts WHERE database = current_database());
    END IF;
END $$;

-- Deletes some of the log rows that are visible in a snapshot, and says whether it got them all.
CREATE OR REPLACE FUNCTION bloom_guard.delete_up_to(horizon pg_snapshot, batch bigint) RETURNS bool
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off SET enable_seqscan = off AS $$
DECLARE
    deleted bigint;
BEGIN
    DELETE FROM bloom_guard.log WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM bloom_guard.log
         WHERE source = ANY (ARRAY(SELECT unnest(bloom_guard.logged_sources())))
           AND xid < pg_snapshot_xmax(horizon) AND pg_visible_in_snapshot(xid, horizon)
         LIMIT batch));
    GET DIAGNOSTICS deleted = ROW_COUNT;
    RETURN deleted < batch;
END $$;

-- Deletes a batch of old log rows, and returns the seconds until it is worth calling again.
-- Age is judged by a snapshot taken one retention ago: a timestamp would lose the rows of a long
-- transaction. A caller that finds another at work leaves.
CREATE OR REPLACE FUNCTION bloom_guard.prune() RETURNS float8
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET lock_timeout = '1s' AS $$
DECLARE
    retention CONSTANT interval := coalesce((SELECT retention FROM bloom_guard.state), '1 hour');
    e bloom_guard.epoch;
BEGIN
    PERFORM bloom_guard.renew_epoch();
    SELECT * INTO e FROM bloom_guard.epoch FOR UPDATE SKIP LOCKED;
    IF NOT FOUND THEN
        RETURN 1;
    END IF;
    IF e.next_horizon IS NULL OR e.next_horizon_at <= clock_timestamp() - retention THEN
        UPDATE bloom_guard.epoch
           SET horizon = coalesce(next_horizon, horizon),
               next_horizon = pg_current_snapshot(), next_horizon_at = clock_timestamp()
         WHERE only_row
        RETURNING * INTO e;
    END IF;
    RETURN CASE WHEN bloom_guard.delete_up_to(e.horizon, 20000) THEN least(extract(epoch FROM retention) / 4, 60) ELSE 0 END;
END $$;

-- The same within a writer's transaction, once it is clear that no replica prunes. It waits for nobody.
CREATE OR REPLACE FUNCTION bloom_guard.prune_if_overdue(batch bigint) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET lock_timeout = '1ms' AS $$
DECLARE
    retention CONSTANT interval := coalesce((SELECT retention FROM bloom_guard.state), '1 hour');
    overdue_before CONSTANT timestamptz := clock_timestamp() - retention - least(retention, '2 minutes');
    e bloom_guard.epoch;
BEGIN
    SELECT * INTO e FROM bloom_guard.epoch WHERE next_horizon_at < overdue_before FOR UPDATE SKIP LOCKED;
    IF FOUND THEN
        UPDATE bloom_guard.epoch SET horizon = next_horizon WHERE horizon::text IS DISTINCT FROM next_horizon::text AND next_horizon IS NOT NULL;
        -- It stays overdue until the old rows are gone, so that later writers go on with them.
        IF bloom_guard.delete_up_to(e.next_horizon, batch) THEN
            UPDATE bloom_guard.epoch SET next_horizon = pg_current_snapshot(), next_horizon_at = clock_timestamp() WHERE only_row;
        END IF;
    ELSIF pg_postmaster_start_time() < overdue_before AND NOT EXISTS (SELECT FROM bloom_guard.epoch) THEN
        -- A crash has emptied it. With no file, this row is no epoch that a cursor could have.
        INSERT INTO bloom_guard.epoch (next_horizon) VALUES (pg_current_snapshot());
    END IF;
END $$;

-- The log's size, and how long ago it should have been pruned. A crash empties it.
CREATE OR REPLACE FUNCTION bloom_guard.log_health() RETURNS TABLE (bytes bigint, overdue_seconds float8)
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET lock_timeout = '1s' AS $$
    SELECT pg_total_relation_size('bloom_guard.log'),
           extract(epoch FROM now() - coalesce(e.next_horizon_at, pg_postmaster_start_time()) - retention)::float8
      FROM bloom_guard.state LEFT JOIN bloom_guard.epoch e ON true
$$;
