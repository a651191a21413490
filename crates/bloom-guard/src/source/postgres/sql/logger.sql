DECLARE
    old_key text;
    new_key text;
    old_keys text[];
    new_keys text[];
    bulk_rows bigint;
BEGIN
    BEGIN
        IF TG_LEVEL = 'STATEMENT' AND TG_OP = 'INSERT' THEN
            new_keys := ARRAY(SELECT %2$s FROM added r WHERE %3$s LIMIT 201);
        ELSIF TG_LEVEL = 'ROW' THEN
            old_key := %4$s;
            new_key := %5$s;
        ELSIF TG_OP = 'UPDATE' THEN
            SELECT ARRAY(SELECT %2$s FROM removed r WHERE %3$s LIMIT 201),
                   ARRAY(SELECT %2$s FROM added r WHERE %3$s LIMIT 201)
              INTO old_keys, new_keys;
        ELSIF TG_OP = 'DELETE' THEN
            old_keys := ARRAY(SELECT %2$s FROM removed r WHERE %3$s LIMIT 201);
        END IF;
    EXCEPTION
        WHEN undefined_column THEN
            -- The column was renamed, which followers notice by themselves.
            RETURN NULL;
        WHEN datatype_mismatch THEN
            -- The column has another type than when this session planned the lines above.
            EXECUTE concat('SELECT ', %6$L, ', ', %7$L) INTO old_key, new_key USING OLD, NEW;
    END;
    -- The trigger with an argument logs keys only. A WHEN clause on the key's column would do this for
    -- less, but would fail every migration that changes that column's type.
    IF TG_NARGS > 0 AND old_key IS NOT DISTINCT FROM new_key THEN
        RETURN NULL;
    END IF;

    -- A dropped log must not fail the application's write. The install that brings it back waits
    -- for this lock, so no such write commits after that. A renamed log could come back unseen.
    IF to_regclass('bloom_guard.log') IS NULL THEN
        PERFORM pg_advisory_xact_lock_shared(hashtextextended('bloom_guard.log', 0));
        BEGIN
            LOCK bloom_guard.log IN ACCESS SHARE MODE;
        EXCEPTION WHEN undefined_table THEN
            IF NOT EXISTS (SELECT FROM pg_trigger WHERE tgfoid = to_regproc('bloom_guard.notice_tampering')) THEN
                RETURN NULL;
            END IF;
        END;
    END IF;

    -- Each transaction sets up every expression that it reaches, so the commonest cases come first.
    IF cardinality(coalesce(new_keys, old_keys)) BETWEEN 1 AND 200 AND (old_keys <> new_keys) IS NOT TRUE THEN
        INSERT INTO bloom_guard.log (source, op, keys)
        VALUES (%1$s, CASE WHEN old_keys IS NULL THEN 'i' WHEN new_keys IS NULL THEN 'd' ELSE 'u'::"char" END,
                coalesce(new_keys, old_keys));
    ELSIF new_key IS NOT NULL AND (old_key <> new_key) IS NOT TRUE THEN
        INSERT INTO bloom_guard.log (source, op, key)
        VALUES (%1$s, CASE WHEN old_key IS NULL THEN 'i' ELSE 'u'::"char" END, new_key);
    ELSIF old_key IS NOT NULL THEN
        INSERT INTO bloom_guard.log (source, op, key)
        SELECT %1$s, 'd'::"char", old_key UNION ALL SELECT %1$s, 'i', new_key WHERE new_key IS NOT NULL;
    ELSIF TG_OP = 'TRUNCATE' THEN
        INSERT INTO bloom_guard.log (source, op) VALUES (%1$s, 't');
    ELSIF old_keys <> '{}' OR new_keys <> '{}' THEN
        -- A cascade can update a row again, so a key that is new can be among the old ones too.
        EXECUTE format(
            'INSERT INTO bloom_guard.log (source, op, keys)
             SELECT %1$s, op::"char", array_agg(key)
               FROM (SELECT *, row_number() OVER () / 200 AS batch FROM (' || CASE TG_OP
                WHEN 'INSERT' THEN 'SELECT ''i'' AS op, %%1$s AS key FROM added r WHERE %%2$s'
                WHEN 'DELETE' THEN 'SELECT ''d'' AS op, %%1$s AS key FROM removed r WHERE %%2$s'
                ELSE 'SELECT CASE WHEN sum(rows) > 0 THEN ''i'' WHEN sum(rows) < 0 THEN ''d'' ELSE ''u'' END AS op, key
                        FROM (SELECT -1, %%1$s COLLATE "C" FROM removed r WHERE %%2$s UNION ALL
                              SELECT 1, %%1$s COLLATE "C" FROM added r WHERE %%2$s) sides (rows, key)
                       GROUP BY key' END || ') changes) numbered
              GROUP BY op, batch', %2$L, %3$L);
        GET DIAGNOSTICS bulk_rows = ROW_COUNT;
    END IF;

    -- One write in 64 sees to it that the log has a bound. `random` would upset a session's seed.
    IF bulk_rows > 0 OR date_part('microseconds', clock_timestamp())::int & 63 = 0 THEN
        BEGIN
            PERFORM bloom_guard.prune_if_overdue(500 + coalesce(bulk_rows, 0) * 2);
        EXCEPTION WHEN OTHERS THEN
            -- Whatever kept it from that must not fail the write.
        END;
    END IF;
    RETURN NULL;
END
