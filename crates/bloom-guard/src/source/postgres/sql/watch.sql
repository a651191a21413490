-- The kinds of key that columns hold, or an error that says why no guard can follow one.
CREATE OR REPLACE FUNCTION bloom_guard.key_kind(watched regclass, columns name[], ignores_case bool, has_fold bool)
RETURNS text[] LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_column
DECLARE
    one name;
    verdict record;
    kinds text[];
BEGIN
    FOREACH one IN ARRAY columns LOOP
        SELECT * INTO verdict FROM (
            WITH wanted (table_oid, column_name, table_label, column_label, ignores_case, has_fold) AS (
                SELECT watched::oid, one, watched::text, format('%s.%I', watched, one), ignores_case, has_fold)
@key@
        ) checked;
        IF verdict.cause IS NOT NULL THEN
            RAISE wrong_object_type USING MESSAGE = verdict.cause || '. Fix: ' || verdict.fix;
        END IF;
        kinds := kinds || verdict.kind;
    END LOOP;
    RETURN kinds;
END $$;

-- SQL that says whether a row has a key, and SQL for that key as text. The parts of a key have `/`
-- between them. `concat` runs no cast, which the table's owner could have written.
CREATE OR REPLACE FUNCTION bloom_guard.key_sql(row_name text, columns name[], OUT has_key text, OUT key text)
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off AS $$
    SELECT string_agg(part || ' IS NOT NULL', ' AND ' ORDER BY place),
           string_agg(format(CASE cardinality(columns) WHEN 1 THEN 'concat(%s)'
                             ELSE 'replace(replace(concat(%s) COLLATE "C", ''~'', ''~0''), ''/'', ''~1'')' END, part),
                      ' || ''/'' || ' ORDER BY place)
      FROM unnest(columns) WITH ORDINALITY c (name, place), format('%s.%I', row_name, name) part
$$;

-- The body of a source's trigger function.
CREATE OR REPLACE FUNCTION bloom_guard.logger(s bloom_guard.sources) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT pg_catalog.format($body$
@logger@$body$, s.id, r.key, r.has_key, keys[1], keys[2], keys[3], keys[4])
      FROM coalesce(s.key_columns, ARRAY[s.key_column]) columns, bloom_guard.key_sql('r', columns) r,
           LATERAL (SELECT pg_catalog.array_agg(pg_catalog.format('CASE WHEN %s THEN %s END', has_key, key) ORDER BY place)
                      FROM pg_catalog.unnest('{OLD,NEW,($1),($2)}'::text[]) WITH ORDINALITY n (name, place),
                           bloom_guard.key_sql(name, columns)) nullable (keys)
$$;

CREATE OR REPLACE FUNCTION bloom_guard.write_logger(s bloom_guard.sources) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format('CREATE OR REPLACE FUNCTION bloom_guard.log_%s() RETURNS trigger LANGUAGE plpgsql'
                   ' SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS %L', s.id, bloom_guard.logger(s));
    UPDATE bloom_guard.sources SET function_hash = sha256(convert_to(bloom_guard.logger(s), getdatabaseencoding()))
     WHERE id = s.id;
END $$;

-- Installs or repairs the triggers that log a table's key. Several columns go by a name of their own.
CREATE OR REPLACE FUNCTION bloom_guard.watch_key(watched regclass, watched_column name, columns name[], updates bool)
RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET client_min_messages = warning AS $$
DECLARE
    server CONSTANT int := current_setting('server_version_num');
    -- Statement triggers are far cheaper for bulk writes. But they miss writes that go through a
    -- parent or straight to a partition, and some minor versions hide from them a MERGE beside a
    -- data-modifying WITH.
    by_statement CONSTANT bool := (SELECT relkind = 'r' FROM pg_class WHERE oid = watched)
        AND NOT EXISTS (SELECT FROM pg_inherits WHERE inhrelid = watched)
        AND server % 10000 >= CASE server / 10000 WHEN 15 THEN 16 WHEN 16 THEN 12 WHEN 17 THEN 8 WHEN 18 THEN 2 ELSE 0 END;
    s bloom_guard.sources;
    logs text;
    of_keys text;
    of_rows text;
    suffix text;
    definition text;
BEGIN
    PERFORM pg_advisory_xact_lock(hashtextextended('bloom_guard.install', 0));
@stale@
    SELECT c.source, c.logs INTO s.id, logs FROM bloom_guard.coverage(watched, watched_column) c;
    SELECT * INTO s FROM bloom_guard.sources WHERE id = s.id;
    -- A table that has given up this name still logs under it. Its keys are not this table's to show.
    IF EXISTS (SELECT FROM pg_trigger WHERE tgfoid = to_regproc('bloom_guard.log_' || s.id)
                  AND tgrelid NOT IN (SELECT member FROM bloom_guard.family(watched))) THEN
        PERFORM bloom_guard.lock_out(ARRAY[watched]), bloom_guard.hide_from_publications(true);
        EXECUTE format('DROP FUNCTION bloom_guard.log_%s CASCADE', s.id);
        DELETE FROM bloom_guard.sources WHERE id = s.id;
        updates := updates OR s.logs_updates;
        logs := NULL;
    END IF;
    IF logs = 'rows' OR logs = 'keys' AND NOT updates THEN
        IF EXISTS (SELECT FROM pg_trigger JOIN pg_proc p ON p.oid = tgfoid
                    WHERE tgrelid = watched AND tgname = format('bloom_guard_%s_rows', s.id)
                      AND (tgenabled = 'R') = by_statement AND prosrc = bloom_guard.logger(s)) THEN
            PERFORM bloom_guard.secure();
            RETURN;
        END IF;
    END IF;

    PERFORM bloom_guard.lock_out(ARRAY[watched]), bloom_guard.hide_from_publications(true);
    IF logs <> 'nothing' AND current_setting('transaction_isolation') = 'read committed' THEN
        of_keys := bloom_guard.fingerprint_of(ARRAY[s.id], ARRAY[watched::oid], false);
        of_rows := bloom_guard.fingerprint_of(ARRAY[s.id], ARRAY[watched::oid], true);
    END IF;
    -- A dump of the schema alone brings trigger functions without their sources.
    PERFORM setval(pg_get_serial_sequence('bloom_guard.sources', 'id'), max(id))
       FROM (SELECT id FROM bloom_guard.sources UNION ALL SELECT max(source) FROM bloom_guard.log UNION ALL
             SELECT substring(proname FROM '^log_([0-9]+)$')::int FROM pg_proc
              WHERE pronamespace = 'bloom_guard'::regnamespace) taken;
    INSERT INTO bloom_guard.sources AS known (schema_name, table_name, key_column, key_columns, logs_updates)
    SELECT nspname, relname, watched_column, nullif(columns, ARRAY[watched_column]), updates
      FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = watched
        ON CONFLICT (schema_name, table_name, key_column)
        -- Another guard may rely on the updates, unless it was uninstalled.
        DO UPDATE SET logs_updates = updates OR known.logs_updates AND logs IS NOT NULL
    RETURNING * INTO s;
    PERFORM bloom_guard.write_logger(s);

    FOR suffix, definition IN VALUES
        ('rows', CASE WHEN s.logs_updates THEN 'INSERT OR UPDATE OR DELETE ON %1$s FOR EACH ROW'
                      ELSE 'INSERT OR DELETE ON %1$s FOR EACH ROW' END),
        ('rekey', CASE WHEN NOT s.logs_updates THEN 'UPDATE ON %1$s FOR EACH ROW' END),
        ('insert', CASE WHEN by_statement THEN 'INSERT ON %1$s REFERENCING NEW TABLE added' END),
        ('delete', CASE WHEN by_statement THEN 'DELETE ON %1$s REFERENCING OLD TABLE removed' END),
        ('update', CASE WHEN by_statement AND s.logs_updates
                        THEN 'UPDATE ON %1$s REFERENCING OLD TABLE removed NEW TABLE added' END),
        ('truncate', 'TRUNCATE ON %1$s')
    LOOP
        IF definition IS NOT NULL THEN
            EXECUTE format('CREATE OR REPLACE TRIGGER bloom_guard_%1$s_%2$s AFTER %3$s EXECUTE FUNCTION bloom_guard.log_%1$s(%4$s)',
                           s.id, suffix, format(definition, watched), CASE suffix WHEN 'rekey' THEN 'keys_only' END);
            -- Logical replication fires only row triggers, and only those enabled REPLICA or ALWAYS.
            EXECUTE format('ALTER TABLE %s ENABLE %s TRIGGER bloom_guard_%s_%s', watched,
                           CASE WHEN by_statement AND suffix = 'rows' THEN 'REPLICA' ELSE 'ALWAYS' END, s.id, suffix);
        ELSE
            EXECUTE format('DROP TRIGGER IF EXISTS bloom_guard_%s_%s ON %s', s.id, suffix, watched);
        END IF;
    END LOOP;
    PERFORM bloom_guard.secure();
    PERFORM bloom_guard.keep_fingerprints(s.id, of_keys, of_rows);
    PERFORM bloom_guard.hide_from_publications(false);
END $$;

-- Users' migrations hold version 1's install SQL, which calls this. One may run after another
-- service has installed a later version in the same database.
CREATE OR REPLACE FUNCTION bloom_guard.watch(watched regclass, watched_column name, updates bool)
RETURNS void LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT bloom_guard.key_kind(watched, ARRAY[watched_column], false, false);
    SELECT bloom_guard.watch_key(watched, watched_column, ARRAY[watched_column], updates);
$$;

CREATE OR REPLACE FUNCTION bloom_guard.require_same(kinds text[], other_kinds text[], cause text)
RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF kinds <> other_kinds THEN
        RAISE datatype_mismatch USING MESSAGE = cause || '. Fix: name the columns that hold the same values';
    END IF;
END $$;

-- Records that a watched table's column holds the keys of another.
CREATE OR REPLACE FUNCTION bloom_guard.link(joined regclass, joined_column name, guarded regclass, guarded_column name)
RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    joined_id CONSTANT int := (SELECT source FROM bloom_guard.coverage(joined, joined_column));
    guarded_id CONSTANT int := (SELECT source FROM bloom_guard.coverage(guarded, guarded_column));
BEGIN
    IF guarded_id <> ALL (SELECT unnest(joined_to) FROM bloom_guard.sources WHERE id = joined_id) THEN
        PERFORM bloom_guard.hide_from_publications(true);
        UPDATE bloom_guard.sources SET joined_to = joined_to || guarded_id WHERE id = joined_id;
        PERFORM bloom_guard.hide_from_publications(false);
    END IF;
END $$;

-- Runs one guard's calls of the functions above with the caller's own rights, once it gets the locks.
CREATE OR REPLACE FUNCTION bloom_guard.install(tables text[], calls text) RETURNS void LANGUAGE plpgsql AS $$
@install@$$;
