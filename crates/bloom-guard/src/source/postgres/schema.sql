-- bloom-guard's schema, version 1. Running this again changes nothing.
DO $bloom_guard$
BEGIN
-- Replicas may install at the same moment.
PERFORM pg_advisory_xact_lock(hashtextextended('bloom_guard.install', 0));

IF NOT EXISTS (SELECT FROM pg_tables WHERE schemaname = 'bloom_guard' AND tablename = 'state') THEN
    CREATE SCHEMA IF NOT EXISTS bloom_guard;

    CREATE TABLE bloom_guard.state (
        only_row bool PRIMARY KEY DEFAULT true CHECK (only_row),
        version int NOT NULL,
        retention interval NOT NULL DEFAULT '1 hour',
        -- Log rows that are visible in this snapshot may be gone.
        horizon pg_snapshot,
        next_horizon pg_snapshot,
        next_horizon_at timestamptz
    );
    INSERT INTO bloom_guard.state (version) VALUES (1);

    -- A crash or a failover empties an unlogged table. Both reuse transaction ids.
    CREATE UNLOGGED TABLE bloom_guard.epoch (
        only_row bool PRIMARY KEY DEFAULT true CHECK (only_row),
        token uuid NOT NULL DEFAULT gen_random_uuid(),
        server_started_at timestamptz NOT NULL DEFAULT pg_postmaster_start_time()
    );

    CREATE TABLE bloom_guard.sources (
        id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
        schema_name name NOT NULL,
        table_name name NOT NULL,
        key_column name NOT NULL,
        logs_updates bool NOT NULL,
        function_hash bytea,
        UNIQUE (schema_name, table_name, key_column)
    );

    CREATE TABLE bloom_guard.log (
        xid xid8 NOT NULL DEFAULT pg_current_xact_id(),
        source int NOT NULL,
        -- (i)nsert, (u)pdate, (d)elete or (t)runcate
        op "char" NOT NULL,
        key text
    );
    CREATE INDEX ON bloom_guard.log (source, xid);
    -- Without this, a publication FOR ALL TABLES would make pruning fail.
    ALTER TABLE bloom_guard.log REPLICA IDENTITY FULL;

    -- Whoever removes rows that a follower may still need starts a new epoch.
    CREATE FUNCTION bloom_guard.notice_tampering() RETURNS trigger
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    BEGIN
        IF EXISTS (SELECT FROM removed, bloom_guard.state
                    WHERE pg_visible_in_snapshot(removed.xid, state.horizon) IS NOT TRUE) THEN
            UPDATE bloom_guard.epoch SET token = gen_random_uuid() WHERE only_row;
        END IF;
        RETURN NULL;
    END $$;
    CREATE TRIGGER on_delete AFTER DELETE ON bloom_guard.log REFERENCING OLD TABLE AS removed
        EXECUTE FUNCTION bloom_guard.notice_tampering();
    CREATE TRIGGER on_update AFTER UPDATE ON bloom_guard.log REFERENCING OLD TABLE AS removed
        EXECUTE FUNCTION bloom_guard.notice_tampering();
    ALTER TABLE bloom_guard.log ENABLE ALWAYS TRIGGER on_delete, ENABLE ALWAYS TRIGGER on_update;
ELSE
    IF (SELECT version FROM bloom_guard.state) > 1 THEN
        RETURN; -- A later release is installed, and serves this one too.
    END IF;
END IF;

-- A table and all its descendants, each with the version of its link to its parent.
CREATE OR REPLACE FUNCTION bloom_guard.family(root oid) RETURNS TABLE (member oid, link xid)
LANGUAGE sql STABLE AS $$
    WITH RECURSIVE family (member, link) AS (
        SELECT root, NULL::pg_catalog.xid
        UNION ALL
        SELECT i.inhrelid, i.xmin FROM family JOIN pg_catalog.pg_inherits i ON i.inhparent = member
    )
    SELECT member, link FROM family
$$;

-- The source for a table's column, if it has one, and what its triggers are sure to log:
-- 'rows' (every change), 'keys' (keys that come and go) or 'nothing'.
CREATE OR REPLACE FUNCTION bloom_guard.coverage(watched oid, watched_column name)
RETURNS TABLE (source int, logs text)
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT s.id,
           CASE WHEN sha256(textsend(p.prosrc)) IS DISTINCT FROM s.function_hash
                  OR bool_and(has.truncation) FILTER (WHERE member = watched) IS NOT TRUE THEN 'nothing'
                WHEN bool_and(has.all_changes) THEN 'rows'
                WHEN bool_and(has.key_changes) THEN 'keys'
                ELSE 'nothing' END
      FROM pg_class c
      JOIN pg_namespace n ON n.oid = c.relnamespace
      JOIN bloom_guard.sources s
        ON (s.schema_name, s.table_name, s.key_column) = (n.nspname, c.relname, watched_column)
      JOIN pg_proc p ON p.proname = 'log_' || s.id AND p.pronamespace = 'bloom_guard'::regnamespace,
           bloom_guard.family(watched),
           LATERAL (
               -- tgtype's bits: row 1, insert 4, delete 8, update 16, truncate 32.
               SELECT count(*) FILTER (WHERE tgtype = 32) > 0 AS truncation,
                      count(*) FILTER (WHERE tgtype = 29) > 0 AS all_changes,
                      count(DISTINCT tgtype) FILTER (WHERE tgtype IN (13, 17)) = 2 AS key_changes
                 FROM pg_trigger t
                WHERE tgrelid = member AND tgfoid = p.oid AND tgenabled = 'A' AND tgattr = ''
                  -- A WHEN clause follows its column through a rename; the function does not.
                  AND (tgqual IS NULL OR tgtype = 17 AND EXISTS (
                          SELECT FROM pg_depend d
                            JOIN pg_attribute a ON (a.attrelid, a.attnum) = (d.refobjid, d.refobjsubid)
                           WHERE d.classid = 'pg_trigger'::regclass AND d.objid = t.oid
                             AND a.attname = watched_column))
           ) has
     WHERE c.oid = watched
     GROUP BY s.id, p.prosrc
$$;

-- Installs or repairs the triggers that log a table's column.
CREATE OR REPLACE FUNCTION bloom_guard.watch(watched regclass, watched_column name, updates bool)
RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET client_min_messages = warning AS $$
DECLARE
    s bloom_guard.sources;
    body text;
    suffix text;
    events text;
    firing text;
BEGIN
    PERFORM pg_advisory_xact_lock(hashtextextended('bloom_guard.install', 0));
    IF EXISTS (SELECT FROM bloom_guard.coverage(watched, watched_column)
                WHERE logs = 'rows' OR logs = 'keys' AND NOT updates) THEN
        RETURN;
    END IF;
    IF NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = watched AND attname = watched_column) THEN
        RAISE undefined_column USING MESSAGE = format('%s has no column %I', watched, watched_column);
    END IF;

    INSERT INTO bloom_guard.sources AS known (schema_name, table_name, key_column, logs_updates)
    SELECT nspname, relname, watched_column, updates
      FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = watched
        ON CONFLICT (schema_name, table_name, key_column)
        -- Another guard may rely on the updates.
        DO UPDATE SET logs_updates = known.logs_updates OR updates
    RETURNING * INTO s;

    body := format($body$
        DECLARE
            old_key text;
            new_key text;
        BEGIN
            BEGIN
                old_key := OLD.%1$I;
                new_key := NEW.%1$I;
            EXCEPTION WHEN undefined_column OR datatype_mismatch THEN
                -- The column was renamed or retyped. That must not fail the application's write.
                old_key := to_jsonb(OLD) ->> %1$L;
                new_key := to_jsonb(NEW) ->> %1$L;
            END;
            IF old_key = new_key THEN
                INSERT INTO bloom_guard.log (source, op, key) VALUES (%2$s, 'u', new_key);
                RETURN NULL;
            END IF;
            IF old_key IS NOT NULL THEN
                INSERT INTO bloom_guard.log (source, op, key) VALUES (%2$s, 'd', old_key);
            END IF;
            IF new_key IS NOT NULL THEN
                INSERT INTO bloom_guard.log (source, op, key) VALUES (%2$s, 'i', new_key);
            ELSIF TG_OP = 'TRUNCATE' THEN
                INSERT INTO bloom_guard.log (source, op) VALUES (%2$s, 't');
            END IF;
            RETURN NULL;
        END $body$, watched_column, s.id);
    EXECUTE format('CREATE OR REPLACE FUNCTION bloom_guard.log_%s() RETURNS trigger LANGUAGE plpgsql'
                   ' SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS %L', s.id, body);
    UPDATE bloom_guard.sources SET function_hash = sha256(textsend(body)) WHERE id = s.id;

    -- Row triggers that are enabled ALWAYS also see logical replication and writes to a partition.
    FOR suffix, events, firing IN VALUES
        ('rows', CASE WHEN s.logs_updates THEN 'INSERT OR UPDATE OR DELETE' ELSE 'INSERT OR DELETE' END, 'ROW'),
        ('rekey', CASE WHEN NOT s.logs_updates THEN 'UPDATE' END,
                  format('ROW WHEN (OLD.%1$I IS DISTINCT FROM NEW.%1$I)', watched_column)),
        ('truncate', 'TRUNCATE', 'STATEMENT')
    LOOP
        IF events IS NOT NULL THEN
            EXECUTE format('CREATE OR REPLACE TRIGGER bloom_guard_%1$s_%2$s AFTER %3$s ON %4$s FOR EACH %5$s'
                           ' EXECUTE FUNCTION bloom_guard.log_%1$s()', s.id, suffix, events, watched, firing);
            EXECUTE format('ALTER TABLE %s ENABLE ALWAYS TRIGGER bloom_guard_%s_%s', watched, s.id, suffix);
        ELSE
            EXECUTE format('DROP TRIGGER IF EXISTS bloom_guard_%s_%s ON %s', s.id, suffix, watched);
        END IF;
    END LOOP;
END $$;

-- Removes those triggers. The source's row stays, so that its log is still pruned.
CREATE OR REPLACE FUNCTION bloom_guard.unwatch(watched regclass, watched_column name)
RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET client_min_messages = warning AS $$
DECLARE
    source int;
BEGIN
    FOR source IN
        UPDATE bloom_guard.sources SET logs_updates = false, function_hash = NULL
         WHERE key_column = watched_column
           AND to_regproc('bloom_guard.log_' || id) IN (SELECT tgfoid FROM pg_trigger WHERE tgrelid = watched)
        RETURNING id
    LOOP
        EXECUTE format('DROP FUNCTION bloom_guard.log_%s() CASCADE', source);
    END LOOP;
END $$;

-- Names the stretch of time within which transaction ids can be compared. NULL after a crash.
CREATE OR REPLACE FUNCTION bloom_guard.current_epoch() RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT token || ' ' || current_database() FROM bloom_guard.epoch
             WHERE server_started_at = pg_postmaster_start_time());
END $$;

CREATE OR REPLACE FUNCTION bloom_guard.renew_epoch() RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET lock_timeout = '1s' AS $$
BEGIN
    IF bloom_guard.current_epoch() IS NOT NULL THEN
        RETURN;
    END IF;
    PERFORM FROM bloom_guard.state FOR UPDATE;
    IF bloom_guard.current_epoch() IS NULL THEN
        -- A dump from another cluster brings a horizon, and log rows, from the future.
        UPDATE bloom_guard.state SET horizon = NULL, next_horizon = NULL WHERE only_row;
        DELETE FROM bloom_guard.log WHERE source = ANY (ARRAY(SELECT id FROM bloom_guard.sources))
                                      AND xid >= pg_snapshot_xmax(pg_current_snapshot());
        DELETE FROM bloom_guard.epoch WHERE only_row;
        INSERT INTO bloom_guard.epoch DEFAULT VALUES;
    END IF;
END $$;

-- Changes whenever DDL may have let a row in without a log entry. A catalog row's xmin also
-- gives away a change that has since been undone. A follower of updates depends on every column.
CREATE OR REPLACE FUNCTION bloom_guard.fingerprint(source_ids int[], tables oid[], updates bool)
RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    -- TRUNCATE ignores snapshots, so lock the log first and then ask for its latest file.
    PERFORM FROM bloom_guard.log LIMIT 0;
    RETURN (
        SELECT pg_relation_filenode('bloom_guard.log') || ' ' || sum(hashtextextended(concat_ws(' ',
                   s.id, member, link::text || ':', c.relrowsecurity,
                   -- A TRUNCATE of one partition fires no trigger.
                   CASE WHEN link IS NOT NULL THEN c.relfilenode END,
                   -- A table's row type is renamed with it.
                   (SELECT xmin FROM pg_type WHERE oid = c.reltype),
                   (SELECT attnum || ':' || xmin FROM pg_attribute
                     WHERE attrelid = member AND attname = s.key_column),
                   ARRAY(SELECT xmin FROM pg_attribute
                          WHERE updates AND attrelid = member AND attnum > 0 ORDER BY attnum),
                   ARRAY(SELECT t.oid || ':' || t.xmin || ':' || p.xmin
                           FROM pg_trigger t JOIN pg_proc p ON p.oid = t.tgfoid
                          WHERE t.tgrelid = member AND p.proname = ('log_' || s.id)::name
                          ORDER BY t.oid)), 0))
          FROM unnest(source_ids, tables) AS watched (source, root),
               LATERAL (SELECT * FROM bloom_guard.sources WHERE id = watched.source OFFSET 0) s,
               bloom_guard.family(watched.root),
               LATERAL (SELECT * FROM pg_class WHERE oid = member OFFSET 0) c);
END $$;

-- A cursor for this moment.
CREATE OR REPLACE FUNCTION bloom_guard.head(source_ids int[], tables oid[], updates bool)
RETURNS TABLE (snapshot text, epoch text, fingerprint text)
LANGUAGE sql STABLE SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET lock_timeout = '1s' SET jit = off AS $$
    SELECT pg_current_snapshot()::text, bloom_guard.current_epoch(),
           bloom_guard.fingerprint(source_ids, tables, updates)
$$;

-- The changes that this statement sees and `since` did not, each exactly once, whatever the order
-- of commits. The last row is either ('end', the next cursor) or ('lost', why there is none).
-- The planner settings keep it on the index, however stale the log's statistics are.
CREATE OR REPLACE FUNCTION bloom_guard.poll(
    source_ids int[], tables oid[], updates bool,
    since pg_snapshot, since_epoch text, since_fingerprint text, max_rows bigint
) RETURNS TABLE (kind text, detail text)
LANGUAGE plpgsql STABLE SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET lock_timeout = '1s' SET jit = off
SET enable_seqscan = off SET enable_bitmapscan = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    present pg_snapshot := pg_current_snapshot();
    found_rows bigint;
BEGIN
    IF bloom_guard.current_epoch() IS DISTINCT FROM since_epoch
       OR pg_snapshot_xmax(present) < pg_snapshot_xmax(since) THEN
        detail := 'epoch';
    ELSIF present::text = since::text THEN
        NULL; -- No transaction has ended, so nothing has changed.
    ELSIF bloom_guard.fingerprint(source_ids, tables, updates) IS DISTINCT FROM since_fingerprint THEN
        detail := 'schema';
    ELSIF EXISTS (SELECT FROM bloom_guard.state
                   WHERE only_row
                     AND (pg_snapshot_xmax(since) < pg_snapshot_xmax(horizon)
                          OR EXISTS (SELECT FROM pg_snapshot_xip(since) x
                                      WHERE pg_visible_in_snapshot(x, horizon)))) THEN
        detail := 'pruned';
    ELSE
        RETURN QUERY
            SELECT op::text, key FROM bloom_guard.log
             WHERE source = ANY (source_ids) AND (updates OR op <> 'u')
               AND xid >= pg_snapshot_xmax(since) AND xid < pg_snapshot_xmax(present)
            UNION ALL
            SELECT op::text, key FROM bloom_guard.log
             WHERE source = ANY (source_ids) AND (updates OR op <> 'u')
               AND xid = ANY (ARRAY(SELECT x FROM pg_snapshot_xip(since) x
                                     WHERE pg_visible_in_snapshot(x, present)))
            LIMIT max_rows + 1;
        GET DIAGNOSTICS found_rows = ROW_COUNT;
        IF found_rows > max_rows THEN
            detail := 'backlog';
        END IF;
    END IF;
    kind := CASE WHEN detail IS NULL THEN 'end' ELSE 'lost' END;
    detail := coalesce(detail, present::text);
    RETURN NEXT;
END $$;

-- Deletes a batch of old log rows, and returns the seconds until it is worth calling again.
-- Age is judged by a snapshot taken one retention ago: a timestamp would lose the rows of a long
-- transaction. A caller that finds another at work leaves.
CREATE OR REPLACE FUNCTION bloom_guard.prune() RETURNS float8
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET lock_timeout = '1s' SET jit = off SET enable_seqscan = off AS $$
DECLARE
    batch CONSTANT int := 20000;
    s bloom_guard.state;
    deleted int;
BEGIN
    PERFORM bloom_guard.renew_epoch();
    SELECT * INTO s FROM bloom_guard.state FOR UPDATE SKIP LOCKED;
    IF NOT FOUND THEN
        RETURN 1;
    END IF;
    IF s.next_horizon IS NULL OR s.next_horizon_at <= clock_timestamp() - s.retention THEN
        UPDATE bloom_guard.state
           SET horizon = coalesce(next_horizon, horizon),
               next_horizon = pg_current_snapshot(), next_horizon_at = clock_timestamp()
         WHERE only_row
        RETURNING * INTO s;
    END IF;
    DELETE FROM bloom_guard.log WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM bloom_guard.log
         WHERE source = ANY (ARRAY(SELECT id FROM bloom_guard.sources))
           AND xid < pg_snapshot_xmax(s.horizon) AND pg_visible_in_snapshot(xid, s.horizon)
         LIMIT batch));
    GET DIAGNOSTICS deleted = ROW_COUNT;
    RETURN CASE WHEN deleted = batch THEN 0 ELSE least(extract(epoch FROM s.retention) / 4, 60) END;
END $$;

-- The log's size, and how long ago it should have been pruned.
CREATE OR REPLACE FUNCTION bloom_guard.log_health() RETURNS TABLE (bytes bigint, overdue_seconds float8)
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET lock_timeout = '1s' AS $$
    SELECT pg_total_relation_size('bloom_guard.log'),
           extract(epoch FROM now() - next_horizon_at - retention)::float8
      FROM bloom_guard.state
$$;

-- A source's trigger function stays public: whoever adds a partition needs it.
REVOKE ALL ON FUNCTION bloom_guard.coverage, bloom_guard.watch, bloom_guard.unwatch,
    bloom_guard.renew_epoch, bloom_guard.head, bloom_guard.poll, bloom_guard.prune,
    bloom_guard.log_health FROM PUBLIC;
END $bloom_guard$;
