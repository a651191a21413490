CREATE OR REPLACE FUNCTION bloom_guard.has_any_ended(xids xid8[]) RETURNS bool LANGUAGE plpgsql STABLE STRICT AS $$
BEGIN
    RETURN EXISTS (SELECT FROM unnest(xids) x WHERE pg_visible_in_snapshot(x, pg_current_snapshot()));
END $$;

CREATE OR REPLACE FUNCTION bloom_guard.is_current(started_at timestamptz, file text, prepared xid8[], epoch oid)
RETURNS bool LANGUAGE sql STABLE AS $$
    SELECT started_at = pg_postmaster_start_time() AND file = pg_relation_filepath(epoch)
       AND bloom_guard.has_any_ended(prepared) IS NOT TRUE
$$;

-- Names the stretch of time within which transaction ids can be compared, and the log is whole. It
-- is NULL after a restart, and in a copy of the database.
CREATE OR REPLACE FUNCTION bloom_guard.current_epoch() RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT token || ' ' || current_database() FROM bloom_guard.epoch
             WHERE bloom_guard.is_current(server_started_at, file, prepared, tableoid));
END $$;

-- A cursor for this moment.
CREATE OR REPLACE FUNCTION bloom_guard.head(source_ids int[], tables oid[], updates bool)
RETURNS TABLE (snapshot text, epoch text, fingerprint text)
LANGUAGE sql STABLE SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET lock_timeout = '1s' SET jit = off AS $$
    SELECT pg_current_snapshot()::text, bloom_guard.current_epoch(),
           bloom_guard.fingerprint_of(source_ids, tables, updates)
$$;

-- Whether the session's role could read a source's keys from the tables themselves.
CREATE OR REPLACE FUNCTION bloom_guard.may_see(source_id int) RETURNS bool LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM bloom_guard.sources own
          JOIN bloom_guard.sources s ON s.id = ANY (own.joined_to || own.id)
          JOIN pg_namespace n ON nspname = s.schema_name
          JOIN pg_class c ON (relname, relnamespace) = (s.table_name, n.oid)
          -- Another table may have taken the name of the one that is logged.
          JOIN pg_trigger ON tgrelid = c.oid AND tgfoid = to_regproc('bloom_guard.log_' || s.id)
          -- In here, `current_user` is the function's owner.
          JOIN pg_roles r ON rolname = coalesce(nullif(current_setting('role'), 'none'), session_user)::name
         WHERE own.id = source_id
           AND (SELECT count(*) FROM pg_attribute
                 WHERE attrelid = c.oid AND attname = ANY (coalesce(s.key_columns, ARRAY[s.key_column]))
                   AND has_column_privilege(r.oid, c.oid, attnum, 'SELECT')) = coalesce(cardinality(s.key_columns), 1)
           AND (NOT relrowsecurity OR rolsuper OR rolbypassrls
                OR pg_has_role(r.oid, relowner, 'USAGE') AND NOT relforcerowsecurity));
END $$;

-- Text that has no UTF-8 form equals no request's key, and would fail the statement that sends it.
CREATE OR REPLACE FUNCTION bloom_guard.has_utf8(key text) RETURNS bool
LANGUAGE plpgsql STABLE STRICT SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF key COLLATE "C" !~ '[^ -~]' THEN
        RETURN true;
    END IF;
    BEGIN
        PERFORM convert_to(key, 'UTF8');
        RETURN true;
    EXCEPTION WHEN character_not_in_repertoire OR untranslatable_character THEN
        RETURN false;
    END;
END $$;

-- The log rows that this statement sees and `since` did not, each exactly once, whatever the order
-- of commits.
CREATE OR REPLACE FUNCTION bloom_guard.log_since(source_id int, updates bool, since pg_snapshot)
RETURNS TABLE (op "char", key text, keys text[]) LANGUAGE sql STABLE AS $$
    SELECT op, key, keys FROM bloom_guard.log
     WHERE source = source_id AND (updates OR op <> 'u') AND xid >= pg_snapshot_xmax(since)
       AND xid < pg_snapshot_xmax(pg_current_snapshot())
    UNION ALL
    SELECT op, key, keys FROM bloom_guard.log
     WHERE source = source_id AND (updates OR op <> 'u')
       AND xid = ANY (ARRAY(SELECT x FROM pg_snapshot_xip(since) x
                             WHERE pg_visible_in_snapshot(x, pg_current_snapshot())))
$$;

-- Those rows, as one change for each key.
CREATE OR REPLACE FUNCTION bloom_guard.changes(source_id int, updates bool, since pg_snapshot)
RETURNS TABLE (op text, key text) LANGUAGE sql STABLE AS $$
    SELECT * FROM (SELECT op::text, unnest(coalesce(keys, ARRAY[key])) AS key
                     FROM bloom_guard.log_since(source_id, updates, since)) change
     WHERE key IS NULL OR (SELECT getdatabaseencoding() = 'UTF8') OR bloom_guard.has_utf8(key)
$$;

-- Whether a transaction that was open in `since` has logged something, and has committed by now.
CREATE OR REPLACE FUNCTION bloom_guard.has_late_commit(source_id int, since pg_snapshot) RETURNS bool
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM bloom_guard.log WHERE source = source_id
                      AND xid = ANY (ARRAY(SELECT x FROM pg_snapshot_xip(since) x
                                            WHERE pg_visible_in_snapshot(x, pg_current_snapshot()))));
END $$;

-- Whether rows that `since` did not see may have been pruned.
CREATE OR REPLACE FUNCTION bloom_guard.is_pruned(since pg_snapshot, horizon pg_snapshot) RETURNS bool
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF horizon IS NULL OR pg_snapshot_xmin(since) >= pg_snapshot_xmax(horizon) THEN
        RETURN false;
    END IF;
    RETURN pg_snapshot_xmax(since) < pg_snapshot_xmax(horizon)
        OR EXISTS (SELECT FROM pg_snapshot_xip(since) x WHERE pg_visible_in_snapshot(x, horizon));
END $$;

-- The right to run this marks the roles that may follow the log, in every version of the schema.
-- Only version 1's replicas call it, and the error makes them answer from the table.
CREATE OR REPLACE FUNCTION bloom_guard.poll(
    source_ids int[], tables oid[], updates bool,
    since pg_snapshot, since_epoch text, since_fingerprint text, max_rows bigint
) RETURNS TABLE (kind text, detail text) LANGUAGE plpgsql AS $$
BEGIN
    RAISE feature_not_supported USING MESSAGE = 'bloom-guard''s schema is newer than this replica';
END $$;

-- The changes for any number of followers. Each entry is one source, with its follower's cursor, and
-- with its table if it wants the source's hash. The caller compares, and adds the hashes up. The
-- planner settings keep it on the index, however stale the log's statistics are.
--
--   (0, 'now', the snapshot), (0, 'epoch', the epoch), (entry, 'hash', label and hash),
--   (entry, 'lost', why), (entry, operation, key)
--
-- A serializable transaction gets no rows, since its reads would make writers abort.
CREATE OR REPLACE FUNCTION bloom_guard.follow(
    source_ids int[], tables oid[], updates bool[], sinces pg_snapshot[], max_rows bigint, is_standby bool
) RETURNS TABLE (entry int, kind text, detail text)
LANGUAGE plpgsql STABLE SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET lock_timeout = '1s' SET jit = off
SET enable_seqscan = off SET enable_bitmapscan = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    horizon pg_snapshot;
    candidates int[];
    found_rows bigint;
BEGIN
    IF is_standby OR current_setting('transaction_isolation') = 'serializable' THEN
        RETURN;
    END IF;
    entry := 0;
    kind := 'now';
    detail := pg_current_snapshot();
    RETURN NEXT;
    -- Polls come too seldom to keep the CPU's caches warm, so each node of these plans counts. Most
    -- entries get no further than this rough look at the log, which also locks it. It steps
    -- around open transactions, whose rows it would have to read one by one to find them invisible.
    SELECT 'epoch', token || ' ' || current_database(), e.horizon,
           ARRAY(SELECT n FROM generate_subscripts(source_ids, 1) n
                  WHERE EXISTS (SELECT FROM bloom_guard.log
                                 WHERE source = source_ids[n] AND xid >= pg_snapshot_xmax(sinces[n])
                                   AND xid < pg_snapshot_xmax(pg_current_snapshot()) OFFSET 0)
                     OR pg_snapshot_xmin(sinces[n]) < pg_snapshot_xmax(sinces[n])
                        AND bloom_guard.has_late_commit(source_ids[n], sinces[n]))
      INTO kind, detail, horizon, candidates
      FROM bloom_guard.epoch e WHERE bloom_guard.is_current(server_started_at, file, prepared, tableoid);
    IF NOT FOUND THEN
        RETURN;
    END IF;
    RETURN NEXT;

    FOR n IN 1..cardinality(source_ids) LOOP
        entry := n;
        IF tables[n] IS NOT NULL THEN
            SELECT 'hash', label || ' ' || hash INTO kind, detail
              FROM bloom_guard.source_hash(source_ids[n], tables[n], updates[n]);
            IF FOUND THEN
                RETURN NEXT;
            END IF;
        END IF;
        IF horizon IS NOT NULL AND bloom_guard.is_pruned(sinces[n], horizon) THEN
            RETURN QUERY SELECT n, 'lost', 'pruned';
        ELSIF n <> ALL (candidates) THEN
            CONTINUE;
        ELSIF bloom_guard.may_see(source_ids[n]) THEN
            RETURN QUERY SELECT n, * FROM bloom_guard.changes(source_ids[n], updates[n], sinces[n]) LIMIT max_rows + 1;
            GET DIAGNOSTICS found_rows = ROW_COUNT;
            IF found_rows > max_rows THEN
                RETURN QUERY SELECT n, 'lost', 'backlog';
            END IF;
        ELSIF EXISTS (SELECT FROM bloom_guard.log_since(source_ids[n], updates[n], sinces[n])) THEN
            RETURN QUERY SELECT n, CASE WHEN updates[n] THEN 't' ELSE 'lost' END, 'schema';
        END IF;
    END LOOP;
END $$;
