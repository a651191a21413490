DECLARE
    is_whole CONSTANT bool := NOT EXISTS (
@missing@
    );
    is_current CONSTANT bool := EXISTS (SELECT FROM pg_attribute
                                         WHERE attrelid = to_regclass('bloom_guard.log') AND attname = 'keys');
    -- Only a transaction that sees the latest commits can take version 1's cursors along.
    keeps_cursors CONSTANT bool := is_whole AND NOT is_current AND version = 1
        AND current_setting('transaction_isolation') = 'read committed'
        AND to_regproc('bloom_guard.fingerprint') IS NOT NULL AND to_regproc('bloom_guard.family') IS NOT NULL;
    -- The log's lock is held while these rows are copied.
    most_carried CONSTANT int := 50000;
    locked regclass[];
    grants text[];
    cut xid8;
    old record;
    carried record;
BEGIN
IF NOT (is_whole AND is_current) THEN
    locked := ARRAY(SELECT c.oid FROM pg_class c
                     WHERE relkind IN ('r', 'p') AND relpersistence <> 't'
                       AND pg_has_role(relowner, 'USAGE') AND has_schema_privilege(relnamespace, 'USAGE')
                       AND (relnamespace = 'bloom_guard'::regnamespace OR c.oid IN (
                               SELECT tgrelid FROM pg_trigger JOIN pg_proc p ON p.oid = tgfoid
                                WHERE pronamespace = 'bloom_guard'::regnamespace AND tgparentid = 0)));
    PERFORM bloom_guard.lock_out(locked);
    PERFORM pg_advisory_xact_lock(hashtextextended('bloom_guard.log', 0));
    -- A backup's role, for one, needs the same rights on the new tables.
    grants := ARRAY(SELECT format('GRANT %s ON %s TO %s', privilege_type, c.oid::regclass,
                                  coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC'))
                      FROM pg_class c, aclexplode(relacl)
                     WHERE c.oid IN (to_regclass('bloom_guard.log'), to_regclass('bloom_guard.epoch')));

    IF keeps_cursors THEN
        SELECT coalesce(array_agg(s.id ORDER BY s.id) FILTER (WHERE updates), '{}'),
               array_agg(bloom_guard.fingerprint(ARRAY[s.id], ARRAY[c.oid], updates) ORDER BY s.id, updates)
          INTO carried_ids, carried_prints
          FROM bloom_guard.sources s JOIN pg_namespace n ON nspname = schema_name
          JOIN pg_class c ON (relnamespace, relname) = (n.oid, table_name) AND c.oid = ANY (locked),
               unnest('{f,t}'::bool[]) updates;
        SELECT max((SELECT xid::text::int8 FROM bloom_guard.log WHERE source = s.id ORDER BY log.xid DESC
                    OFFSET most_carried / (SELECT count(*) FROM bloom_guard.sources) LIMIT 1) + 1)::text
          INTO cut FROM bloom_guard.sources s;
        SELECT array_agg(xid) AS xids, array_agg(source) AS sources, array_agg(op) AS ops, array_agg(key) AS keys
          INTO carried FROM bloom_guard.log
         WHERE source = ANY (ARRAY(SELECT id FROM bloom_guard.sources)) AND xid >= coalesce(cut, '0');
        -- A token that is older than its database came with a copy, and names another history.
        SELECT (SELECT token FROM bloom_guard.epoch e, pg_database d
                 WHERE server_started_at = pg_postmaster_start_time()
                   AND datname = current_database() AND age(d.xmin) >= age(e.xmin)) AS token,
               horizon, next_horizon, next_horizon_at
          INTO old FROM bloom_guard.state;
        IF cut IS NOT NULL THEN
            -- The rows that stay behind count as pruned. Open transactions have none of them.
            cut := greatest(cut, pg_snapshot_xmax(old.horizon));
            SELECT format('%s:%s:%s', coalesce(min(x::text::int8)::text, cut::text), cut, string_agg(x::text, ',' ORDER BY x)), NULL
              INTO old.horizon, old.next_horizon
              FROM (SELECT pg_snapshot_xip(pg_current_snapshot()) UNION SELECT pg_current_xact_id()) open (x)
             WHERE x < cut;
        END IF;
    END IF;

    CREATE TABLE IF NOT EXISTS bloom_guard.state (
        only_row bool PRIMARY KEY DEFAULT true CHECK (only_row),
        version int NOT NULL,
        retention interval NOT NULL DEFAULT '1 hour'
    );
    CREATE TABLE IF NOT EXISTS bloom_guard.sources (
        id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
        schema_name name NOT NULL,
        table_name name NOT NULL,
        key_column name NOT NULL,
        logs_updates bool NOT NULL,
        function_hash bytea,
        UNIQUE (schema_name, table_name, key_column)
    );
    ALTER TABLE bloom_guard.sources
        -- For a key of several columns, whose `key_column` is only a name for it.
        ADD IF NOT EXISTS key_columns name[],
        -- Whoever may read one of these sources' tables may see this source's keys too.
        ADD IF NOT EXISTS joined_to int[] NOT NULL DEFAULT '{}',
        -- See `keep_fingerprints`.
        ADD IF NOT EXISTS label text NOT NULL DEFAULT '0',
        ADD IF NOT EXISTS keys_offset numeric NOT NULL DEFAULT 0,
        ADD IF NOT EXISTS rows_offset numeric NOT NULL DEFAULT 0;

    -- A crash or a failover reuses transaction ids, so no cursor outlives one, and the log need not
    -- either. Both empty an unlogged table, which also costs no WAL and is never published.
    DROP TABLE IF EXISTS bloom_guard.log, bloom_guard.epoch;
    CREATE UNLOGGED TABLE bloom_guard.epoch (
        only_row bool PRIMARY KEY DEFAULT true CHECK (only_row),
        token uuid NOT NULL DEFAULT gen_random_uuid(),
        server_started_at timestamptz NOT NULL DEFAULT pg_postmaster_start_time(),
        -- The path of this table's file holds the database's oid, so it differs in every copy.
        file text,
        -- These were prepared when the epoch began, so a crash may have taken their log rows.
        prepared xid8[],
        -- Log rows that are visible in this snapshot may be gone.
        horizon pg_snapshot,
        next_horizon pg_snapshot,
        next_horizon_at timestamptz DEFAULT now()
    );
    CREATE UNLOGGED TABLE bloom_guard.log (
        xid xid8 NOT NULL DEFAULT pg_current_xact_id(),
        source int NOT NULL,
        -- (i)nsert, (u)pdate, (d)elete or (t)runcate
        op "char" NOT NULL,
        -- A row trigger logs one key, and a statement trigger up to 200.
        key text,
        keys text[]
    ) WITH (toast_tuple_target = 8160);
    -- Compressing the keys would cost a bulk write more than all the rest.
    ALTER TABLE bloom_guard.log ALTER keys SET STORAGE EXTERNAL;

    INSERT INTO bloom_guard.epoch (file) VALUES (pg_relation_filepath('bloom_guard.epoch'));
    IF keeps_cursors THEN
        UPDATE bloom_guard.epoch
           SET token = old.token, horizon = old.horizon, next_horizon = old.next_horizon,
               next_horizon_at = coalesce(old.next_horizon_at, now())
         WHERE old.token IS NOT NULL;
        INSERT INTO bloom_guard.log (xid, source, op, key)
        SELECT * FROM unnest(carried.xids, carried.sources, carried.ops, carried.keys) WHERE old.token IS NOT NULL;
    END IF;

    CREATE INDEX ON bloom_guard.log (source, xid);
    CREATE TRIGGER on_delete AFTER DELETE ON bloom_guard.log REFERENCING OLD TABLE AS removed
        EXECUTE FUNCTION bloom_guard.notice_tampering();
    CREATE TRIGGER on_update AFTER UPDATE ON bloom_guard.log REFERENCING OLD TABLE AS removed
        EXECUTE FUNCTION bloom_guard.notice_tampering();
    ALTER TABLE bloom_guard.log ENABLE ALWAYS TRIGGER on_delete, ENABLE ALWAYS TRIGGER on_update;
    EXECUTE array_to_string(grants, ';');
END IF;
END;

IF version IS DISTINCT FROM 3 THEN
    PERFORM bloom_guard.hide_from_publications(true);
    INSERT INTO bloom_guard.state (version) VALUES (3) ON CONFLICT (only_row) DO UPDATE SET version = 3;
END IF;
