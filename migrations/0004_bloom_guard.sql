DO $bloom_guard$
DECLARE
    deadline CONSTANT timestamptz := clock_timestamp() + '30 seconds';
    lock_timeout CONSTANT text := current_setting('lock_timeout');
    messages CONSTANT text := current_setting('client_min_messages');
BEGIN
SET LOCAL client_min_messages = warning;
-- Whoever waits for a lock holds up all who come later. So each attempt waits less than it takes
-- Postgres to call a deadlock, and then lets go of its locks for a while.
FOR attempt IN 1..1000 LOOP
BEGIN
PERFORM set_config('lock_timeout', least(attempt * 100, 800)::text, true);
-- Replicas may do this at the same moment.
PERFORM pg_advisory_xact_lock(hashtextextended('bloom_guard.install', 0));

-- bloom-guard's schema, version 3. This creates it, upgrades versions 1 and 2, and repairs any.
<<shared>>
DECLARE
    version int;
    budget CONSTANT text := current_setting('lock_timeout');
    -- The role that owns the schema's objects, and as which its functions run.
    keeper CONSTANT regrole := (SELECT relowner FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
                                 WHERE nspname = 'bloom_guard' AND relkind = 'r' ORDER BY c.oid LIMIT 1);
    carried_ids int[] := '{}';
    carried_prints text[];
BEGIN
IF NOT pg_has_role(keeper, 'USAGE') THEN
    RAISE insufficient_privilege USING MESSAGE = format('the schema bloom_guard belongs to the role %s.'
        ' Fix: install as a role that has both its rights and the table owner''s: GRANT %1$s TO %I',
        keeper, current_user);
END IF;
IF to_regnamespace('bloom_guard') IS NULL THEN
    IF NOT has_database_privilege(current_database(), 'CREATE') THEN
        RAISE insufficient_privilege USING MESSAGE = format('the first install creates a schema.'
            ' Fix: GRANT CREATE ON DATABASE %I TO %I', current_database(), current_user);
    END IF;
    CREATE SCHEMA bloom_guard;
END IF;
IF attempt > 1 THEN
    -- It may have been autovacuum that was in the way. Outwait it while nobody is held up yet.
    SET LOCAL lock_timeout = '3s';
    LOCK "products" IN SHARE UPDATE EXCLUSIVE MODE;
    PERFORM set_config('lock_timeout', budget, true);
END IF;
IF to_regclass('bloom_guard.state') IS NOT NULL THEN
    SELECT state.version INTO version FROM bloom_guard.state;
    -- A later release is installed, and serves this one too.
    EXIT shared WHEN version > 3;
END IF;

-- Keeps writers and DDL off these tables until the transaction ends, and readers off our own.
-- All calls of one attempt share one `lock_timeout`, so that no writer's wait adds up to a deadlock.
CREATE OR REPLACE FUNCTION bloom_guard.lock_out(tables regclass[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    budget CONSTANT interval := least(nullif(current_setting('lock_timeout')::interval, '0'),
                                      current_setting('deadlock_timeout')::interval * 0.8);
    deadline timestamptz := nullif(current_setting('bloom_guard.lock_by', true), '');
    one regclass;
    is_ours bool;
BEGIN
    IF deadline IS NULL THEN
        -- Autovacuum gives way only to someone who has waited a second. This holds up no query.
        SET LOCAL lock_timeout = '3s';
        FOREACH one IN ARRAY tables LOOP
            EXECUTE format('LOCK %s IN SHARE UPDATE EXCLUSIVE MODE', one);
        END LOOP;
        deadline := clock_timestamp() + budget;
        PERFORM set_config('bloom_guard.lock_by', to_json(deadline) #>> '{}', true);
    END IF;
    -- A writer locks its tables before the log. Some attempt will hit on their order too.
    FOR one, is_ours IN SELECT oid, relnamespace = 'bloom_guard'::regnamespace FROM pg_class
                         WHERE oid = ANY (tables::oid[]) ORDER BY 2, random()
    LOOP
        PERFORM set_config('lock_timeout', greatest(extract(epoch FROM deadline - clock_timestamp()) * 1000, 1)::int::text, true);
        EXECUTE format('LOCK %s IN %s EXCLUSIVE MODE', one, CASE WHEN is_ours THEN 'ACCESS' ELSE 'SHARE ROW' END);
    END LOOP;
    SET LOCAL lock_timeout = '20ms';
END $$;

-- A subscriber halts at a change to a table that it lacks. What is written to an unlogged table is
-- not published, and nor is the rewrite that makes it logged again.
CREATE OR REPLACE FUNCTION bloom_guard.hide_from_publications(hidden bool) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    one regclass;
BEGIN
    FOR one IN SELECT oid FROM pg_class
                WHERE oid IN ('bloom_guard.state'::regclass, 'bloom_guard.sources'::regclass)
                  AND CASE WHEN hidden THEN relpersistence = 'p' AND EXISTS (SELECT FROM pg_publication WHERE puballtables)
                           ELSE relpersistence = 'u' END
    LOOP
        EXECUTE format('ALTER TABLE %s SET %s', one, CASE WHEN hidden THEN 'UNLOGGED' ELSE 'LOGGED' END);
    END LOOP;
END $$;

-- Gives everything to one owner, and each function only to those who need it. A grant changes a
-- trigger function's fingerprint, so this touches nothing that is already right.
CREATE OR REPLACE FUNCTION bloom_guard.secure() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    home CONSTANT oid := 'bloom_guard'::regnamespace;
    keeper CONSTANT regrole := (SELECT relowner FROM pg_class
                                 WHERE relnamespace = home AND relkind = 'r' ORDER BY oid LIMIT 1);
    statement text;
BEGIN
    FOR statement IN
        WITH ours AS (SELECT oid, oid::regprocedure AS function, proname, proowner, proacl FROM pg_proc
                       WHERE pronamespace = home AND pg_has_role(proowner, 'USAGE'))
        SELECT format('ALTER TABLE %s OWNER TO %s', oid::regclass, keeper)
          FROM pg_class WHERE relnamespace = home AND relkind = 'r' AND relowner <> keeper
        UNION ALL
        SELECT format('ALTER FUNCTION %s OWNER TO %s', function, keeper) FROM ours WHERE proowner <> keeper
        UNION ALL
        SELECT format('REVOKE ALL ON FUNCTION %s FROM PUBLIC', function)
          FROM ours WHERE proname NOT IN ('has_utf8', 'partitions') AND has_function_privilege('public', oid, 'EXECUTE')
        UNION ALL
        SELECT format('GRANT EXECUTE ON FUNCTION %s TO %s', function, role::regrole)
          FROM ours, LATERAL (
                   -- A new partition gets its parent's triggers in the name of its creator.
                   SELECT relowner FROM pg_trigger JOIN pg_class c ON c.oid = tgrelid
                    WHERE tgfoid = ours.oid AND relkind = 'p'
                   UNION
                   -- Version 1 granted `poll`, and knew nothing of `follow`.
                   SELECT grantee FROM ours poll, aclexplode(poll.proacl)
                    WHERE poll.proname = 'poll' AND ours.proname = 'follow' AND grantee <> 0
               ) needs (role)
         WHERE role <> keeper AND role NOT IN (SELECT grantee FROM aclexplode(proacl))
    LOOP
        EXECUTE statement;
    END LOOP;
    PERFORM bloom_guard.admit_backups();
END $$;

-- Whoever removes log rows that a follower may still need starts a new epoch.
CREATE OR REPLACE FUNCTION bloom_guard.notice_tampering() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    UPDATE bloom_guard.epoch SET token = gen_random_uuid()
     WHERE EXISTS (SELECT FROM removed WHERE pg_visible_in_snapshot(removed.xid, horizon) IS NOT TRUE);
    RETURN NULL;
END $$;

-- pg_dump fails unless it may read every table, ours too. So a role that may read all others gets
-- ours, which tell it nothing new. The right to run this function marks those who got them that way.
CREATE OR REPLACE FUNCTION bloom_guard.admit_backups() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    marker CONSTANT regproc := 'bloom_guard.admit_backups';
    ours CONSTANT text[] := ARRAY['SELECT ON ALL TABLES IN SCHEMA bloom_guard',
        'SELECT ON ALL SEQUENCES IN SCHEMA bloom_guard', 'EXECUTE ON FUNCTION bloom_guard.admit_backups'];
    role regrole;
    may_dump bool;
    one text;
BEGIN
    FOR role, may_dump IN
        SELECT r.oid, NOT EXISTS (
                   SELECT FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
                    WHERE relkind IN ('r', 'p') AND relpersistence <> 't'
                      AND nspname NOT IN ('pg_catalog', 'information_schema', 'bloom_guard')
                      AND NOT (has_table_privilege(r.oid, c.oid, 'SELECT') AND (NOT relrowsecurity OR rolbypassrls))
                      AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = c.tableoid AND objid = c.oid AND deptype = 'e'))
          FROM pg_roles r WHERE rolname !~ '^pg_' ORDER BY rolcanlogin
    LOOP
        IF may_dump AND NOT has_table_privilege(role, 'bloom_guard.log', 'SELECT') THEN
            FOREACH one IN ARRAY ours || 'USAGE ON SCHEMA bloom_guard'::text LOOP
                EXECUTE format('GRANT %s TO %s', one, role);
            END LOOP;
        ELSIF NOT may_dump AND EXISTS (SELECT FROM pg_proc, aclexplode(proacl)
                                        WHERE oid = marker AND grantee = role AND grantee <> proowner) THEN
            FOREACH one IN ARRAY ours LOOP
                EXECUTE format('REVOKE %s FROM %s', one, role);
            END LOOP;
        END IF;
    END LOOP;
END $$;

-- Lets a role read these columns. The comment on `sources` lists what it could not read before, for
-- the uninstall to take back. A table of its own would halt a subscriber that lacks it.
CREATE OR REPLACE FUNCTION bloom_guard.grant_columns(watched regclass, columns name[], role name)
RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    granted jsonb := coalesce(obj_description('bloom_guard.sources'::regclass, 'pg_class'), '[]');
    one name;
BEGIN
    FOREACH one IN ARRAY columns LOOP
        CONTINUE WHEN has_column_privilege(role, watched, one, 'SELECT');
        EXECUTE format('GRANT SELECT (%I) ON %s TO %I', one, watched, role);
        granted := granted || jsonb_build_object('table_name', watched::text, 'column_name', one, 'role_name', role);
        EXECUTE format('COMMENT ON TABLE bloom_guard.sources IS %L', granted);
    END LOOP;
END $$;

DECLARE
    is_whole CONSTANT bool := NOT EXISTS (
-- A part of the installed schema that is missing or switched off, if there is one.
WITH tables AS (SELECT c.oid, relname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
                 WHERE nspname = 'bloom_guard')
SELECT 'the table bloom_guard.' || name FROM unnest('{log,epoch,state,sources}'::text[]) name
 WHERE name NOT IN (SELECT relname FROM tables)
UNION ALL
SELECT 'the index of bloom_guard.log' FROM tables
 WHERE relname = 'log' AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = tables.oid AND indisvalid)
UNION ALL
SELECT 'the trigger ' || name || ' of bloom_guard.log' FROM tables, unnest('{on_delete,on_update}'::text[]) name
 WHERE relname = 'log'
   AND NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = tables.oid AND tgname = name AND tgenabled = 'A')
LIMIT 1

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
        retention interval NOT NULL DEFAULT '1 hour',
        -- Nothing reads these three. Version 1's install SQL fails without them.
        horizon pg_snapshot,
        next_horizon pg_snapshot,
        next_horizon_at timestamptz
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
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT s.id,
           CASE WHEN sha256(convert_to(p.prosrc, getdatabaseencoding())) IS DISTINCT FROM s.function_hash
                  OR bool_and(32 = ANY (always)) FILTER (WHERE member = watched) IS NOT TRUE THEN 'nothing'
                WHEN bool_and(29 = ANY (always) OR stands_alone AND 29 = ANY (on_replicas) AND arraycontains(always, '{4,8,16}'))
                    THEN 'rows'
                WHEN bool_and(17 = ANY (always) AND (
                         13 = ANY (always) OR stands_alone AND 13 = ANY (on_replicas) AND arraycontains(always, '{4,8}')))
                    THEN 'keys'
                ELSE 'nothing' END
      FROM pg_class c
      JOIN pg_namespace n ON n.oid = c.relnamespace
      JOIN bloom_guard.sources s
        ON (s.schema_name, s.table_name, s.key_column) = (n.nspname, c.relname, watched_column)
      JOIN pg_proc p ON p.proname = 'log_' || s.id AND p.pronamespace = 'bloom_guard'::regnamespace,
           bloom_guard.family(watched),
           LATERAL (
               -- tgtype's bits: row 1, insert 4, delete 8, update 16, truncate 32.
               SELECT coalesce(array_agg(tgtype) FILTER (WHERE tgenabled = 'A'), '{}') AS always,
                      coalesce(array_agg(tgtype) FILTER (WHERE tgenabled = 'R'), '{}') AS on_replicas,
                      -- A write through a parent fires none of a table's statement triggers.
                      c.relkind = 'r' AND NOT EXISTS (SELECT FROM pg_inherits WHERE inhrelid = member) AS stands_alone
                 FROM pg_trigger t
                WHERE tgrelid = member AND tgfoid = p.oid AND tgattr = ''
                  -- Version 2 made a WHEN clause, which follows its column through a rename; the
                  -- function does not. A partition's trigger has its parent's clause, and lists no columns of its own.
                  AND (tgqual IS NULL OR tgparentid <> 0 OR tgtype = 17 AND arraycontained(coalesce(s.key_columns, ARRAY[watched_column]), ARRAY(
                          SELECT a.attname FROM pg_depend d
                            JOIN pg_attribute a ON (a.attrelid, a.attnum) = (d.refobjid, d.refobjsubid)
                           WHERE d.classid = 'pg_trigger'::regclass AND d.objid = t.oid)))
           ) has
     WHERE c.oid = watched
     GROUP BY s.id, p.prosrc
$$;

-- Each partition's part of a source's hash. A TRUNCATE of one fires no trigger, but gives it a new
-- file. This shows only what the catalog shows to everyone.
CREATE OR REPLACE FUNCTION bloom_guard.partitions(root oid, logger oid)
RETURNS TABLE (member oid, link xid, hash bigint) LANGUAGE sql STABLE AS $$
    WITH RECURSIVE tree (member, link, file, has_children) AS (
        SELECT root, NULL::xid, NULL::oid, true
        UNION ALL
        SELECT c.oid, i.xmin, c.relfilenode, c.relhassubclass
          FROM tree, LATERAL (SELECT inhrelid, xmin FROM pg_inherits WHERE inhparent = member OFFSET 0) i,
               LATERAL (SELECT * FROM pg_class WHERE oid = inhrelid OFFSET 0) c
         WHERE has_children
    )
    SELECT member, link, hash_record_extended(ROW(member, link, file,
               ARRAY(SELECT xmin FROM pg_trigger WHERE tgrelid = member AND tgfoid = logger ORDER BY tgname)), 0)
      FROM tree WHERE link IS NOT NULL
$$;

-- This is a function of its own so that a plain table's poll does not start its plan.
CREATE OR REPLACE FUNCTION bloom_guard.partitions_hash(root oid, logger oid) RETURNS numeric
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT coalesce(sum(hash), 0) FROM bloom_guard.partitions(root, logger));
END $$;

-- Changes whenever a row may have got in without a log entry. A catalog row's xmin also gives away
-- a change that has since been undone. The caller must hold a lock on the log.
CREATE OR REPLACE FUNCTION bloom_guard.source_hash(source_id int, root oid, updates bool)
RETURNS TABLE (label text, hash numeric) LANGUAGE sql STABLE AS $$
    SELECT s.label, CASE WHEN updates THEN rows_offset ELSE keys_offset END + hash_record_extended(ROW(
               s.id, c.oid, c.relrowsecurity, p.xmin,
               -- TRUNCATE ignores snapshots, so this takes both the log's latest file and the one
               -- that the snapshot sees.
               pg_relation_filenode('bloom_guard.log'),
               (SELECT relfilenode FROM pg_class WHERE oid = 'bloom_guard.log'::regclass),
               ARRAY(SELECT xmin FROM pg_trigger WHERE tgrelid = 'bloom_guard.log'::regclass ORDER BY tgname),
               ARRAY(SELECT xmin FROM pg_trigger WHERE tgrelid = c.oid AND tgfoid = p.oid ORDER BY tgname),
               -- A cache depends on every column, and on the table's name, which its row type shares.
               CASE WHEN updates THEN (SELECT xmin FROM pg_type WHERE oid = c.reltype) END,
               ARRAY(SELECT xmin FROM pg_attribute
                      WHERE attrelid = c.oid AND attnum > 0 AND (updates OR attname = s.key_column OR attname = ANY (s.key_columns))
                      ORDER BY attnum)), 0)
           + CASE WHEN c.relhassubclass THEN bloom_guard.partitions_hash(c.oid, p.oid) ELSE 0 END
      FROM (SELECT * FROM bloom_guard.sources WHERE id = source_id OFFSET 0) s,
           LATERAL (SELECT oid, xmin FROM pg_proc
                     WHERE proname = ('log_' || s.id)::name AND pronamespace = 'bloom_guard'::regnamespace OFFSET 0) p,
           (SELECT * FROM pg_class WHERE oid = root OFFSET 0) c
$$;

-- The first source's label, and the sum of all their hashes.
CREATE OR REPLACE FUNCTION bloom_guard.fingerprint_of(source_ids int[], tables oid[], updates bool)
RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM FROM bloom_guard.log LIMIT 0;
    RETURN (SELECT max(label) FILTER (WHERE place = 1) || ' ' || sum(hash)
              FROM unnest(source_ids, tables) WITH ORDINALITY watched (source, root, place),
                   bloom_guard.source_hash(source, root, updates));
END $$;

-- Makes a source's fingerprints what they were, so that an upgrade costs no rebuild and no cache.
-- The caller must have kept everyone else off the table since it took them.
CREATE OR REPLACE FUNCTION bloom_guard.keep_fingerprints(source_id int, of_keys text, of_rows text)
RETURNS void LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    UPDATE bloom_guard.sources s
       SET label = split_part(of_keys, ' ', 1),
           keys_offset = keys_offset + split_part(of_keys, ' ', 2)::numeric - keys_now.hash,
           rows_offset = rows_offset + split_part(of_rows, ' ', 2)::numeric - rows_now.hash
      FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace,
           bloom_guard.source_hash(source_id, c.oid, false) keys_now,
           bloom_guard.source_hash(source_id, c.oid, true) rows_now
     WHERE s.id = source_id AND (nspname, relname) = (schema_name, table_name) AND of_keys IS NOT NULL
$$;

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

-- One follower's changes. The last row is either ('end', the next cursor) or ('lost', why there is
-- none). The planner settings keep it on the index, however stale the log's statistics are.
CREATE OR REPLACE FUNCTION bloom_guard.poll(
    source_ids int[], tables oid[], updates bool,
    since pg_snapshot, since_epoch text, since_fingerprint text, max_rows bigint
) RETURNS TABLE (kind text, detail text)
LANGUAGE plpgsql STABLE SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET lock_timeout = '1s' SET jit = off
SET enable_seqscan = off SET enable_bitmapscan = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    present pg_snapshot := pg_current_snapshot();
    source_id int;
    found_rows bigint;
BEGIN
    IF bloom_guard.current_epoch() IS DISTINCT FROM since_epoch
       OR pg_snapshot_xmax(present) < pg_snapshot_xmax(since) THEN
        detail := 'epoch';
    ELSIF (bloom_guard.fingerprint_of(source_ids, tables, updates) = since_fingerprint) IS NOT TRUE THEN
        detail := 'schema';
    ELSIF bloom_guard.is_pruned(since, (SELECT horizon FROM bloom_guard.epoch WHERE only_row)) THEN
        detail := 'pruned';
    END IF;
    FOREACH source_id IN ARRAY source_ids LOOP
        EXIT WHEN detail IS NOT NULL;
        CONTINUE WHEN NOT EXISTS (SELECT FROM bloom_guard.log_since(source_id, updates, since));
        IF bloom_guard.may_see(source_id) THEN
            RETURN QUERY SELECT * FROM bloom_guard.changes(source_id, updates, since) LIMIT max_rows + 1;
            GET DIAGNOSTICS found_rows = ROW_COUNT;
            max_rows := max_rows - found_rows;
            detail := CASE WHEN max_rows < 0 THEN 'backlog' END;
        ELSIF updates THEN
            -- A cache can do without the keys, by dropping all that it holds.
            RETURN QUERY SELECT 't', NULL;
        ELSE
            detail := 'schema';
        END IF;
    END LOOP;
    kind := CASE WHEN detail IS NULL THEN 'end' ELSE 'lost' END;
    detail := coalesce(detail, present::text);
    RETURN NEXT;
END $$;

-- The same for many followers at once. Each entry is one source, with its follower's cursor, and
-- with its table if it wants the source's hash. The caller compares, and adds the hashes up.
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
-- Given `wanted (table_oid, column_name, table_label, column_label, ignores_case, has_fold)`: the
-- kind of key that the column holds, or why no guard can follow it. It needs nothing installed, and
-- gives one row.
SELECT kind, refusal[1] AS cause, refusal[2] AS fix,
       CASE WHEN is_citext THEN '"default"' ELSE o.oid::regcollation::text END AS lower_collation
  FROM wanted
  LEFT JOIN pg_class c ON c.oid = table_oid
  LEFT JOIN pg_attribute a ON attrelid = c.oid AND attname = column_name AND attnum > 0
  LEFT JOIN pg_type t ON t.oid = atttypid
  LEFT JOIN pg_type base ON base.oid = coalesce(nullif(t.typbasetype, 0), t.oid)
  LEFT JOIN pg_collation o ON o.oid = attcollation,
  LATERAL (SELECT base.typname = 'citext' AND base.typtype = 'b') i (is_citext),
  LATERAL (SELECT CASE WHEN is_citext THEN 'text'
                       WHEN base.typnamespace <> 'pg_catalog'::regnamespace THEN NULL
                       WHEN base.typname IN ('int2', 'int4', 'int8') THEN 'integer'
                       WHEN base.typname IN ('text', 'varchar') THEN 'text'
                       WHEN base.typname = 'uuid' THEN 'uuid' END) k (kind),
  LATERAL (SELECT CASE
      WHEN c.oid IS NULL THEN ARRAY[
          'there is no table ' || table_label,
          'check its name and case, and give its schema apart from its name']
      WHEN relkind NOT IN ('r', 'p') THEN ARRAY[
          table_label || ' is a view or a foreign table, whose rows no trigger sees',
          'guard the table that holds the rows, and query the view in the loader']
      WHEN relkind = 'r' AND EXISTS (SELECT FROM pg_inherits WHERE inhparent = c.oid) THEN ARRAY[
          table_label || ' has inheritance children, whose rows its triggers don''t see',
          'use declarative partitioning']
      WHEN EXISTS (WITH RECURSIVE family (member) AS (
                       SELECT c.oid UNION ALL SELECT inhrelid FROM family JOIN pg_inherits ON inhparent = member)
                   SELECT FROM family JOIN pg_foreign_table ON ftrelid = member) THEN ARRAY[
          table_label || ' has a foreign partition, whose rows its triggers don''t see',
          'detach that partition']
      WHEN attnum IS NULL THEN ARRAY[
          'there is no column ' || column_label,
          'check its name and case']
      WHEN kind IS NULL THEN ARRAY[
          column_label || ' has type ' || format_type(base.oid, NULL) || ', where other spellings of a key match its row',
          'use an integer, uuid, text or varchar column as the key']
      WHEN is_citext AND NOT ignores_case THEN ARRAY[
          column_label || ' has type citext, so a key in another case matches its row',
          'call `ignore_case` on the table, or pass --ignore-case; `refers_to` can''t follow such a column']
      WHEN NOT collisdeterministic AND NOT has_fold THEN ARRAY[
          column_label || ' has a nondeterministic collation, so other spellings match',
          'call `fold` on the table, with a fold that joins all spellings which the collation holds equal']
      WHEN attgenerated = 'v' THEN ARRAY[
          column_label || ' is a virtual column, which triggers can''t read',
          'make it a stored column']
      END) r (refusal)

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
$body$, s.id, r.key, r.has_key, keys[1], keys[2], keys[3], keys[4])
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
-- Drops our triggers on `watched` whose source is another table or column, as after a rename.
DECLARE
    live name[] := '{}';
    stale name;
BEGIN
    IF to_regclass('bloom_guard.sources') IS NOT NULL THEN
        live := ARRAY(SELECT 'log_' || known.id FROM bloom_guard.sources known
                        JOIN pg_namespace n ON nspname = schema_name
                        JOIN pg_class c ON (relnamespace, relname) = (n.oid, table_name)
                       -- Version 1 has no `key_columns`.
                       WHERE c.oid = watched
                         AND jsonb_contains(to_jsonb(ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = c.oid)),
                                            coalesce(nullif(to_jsonb(known) -> 'key_columns', 'null'), to_jsonb(key_column))));
    END IF;
    FOR stale IN SELECT tgname FROM pg_trigger JOIN pg_proc p ON p.oid = tgfoid
                  WHERE tgrelid = watched AND tgparentid = 0
                    AND pronamespace = 'bloom_guard'::regnamespace AND proname <> ALL (live)
    LOOP
        EXECUTE format('DROP TRIGGER %I ON %s', stale, watched);
    END LOOP;
END;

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

-- Version 1's install SQL calls this.
CREATE OR REPLACE FUNCTION bloom_guard.watch(watched regclass, watched_column name, updates bool)
RETURNS void LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT bloom_guard.key_kind(watched, ARRAY[watched_column], false, false);
    SELECT bloom_guard.watch_key(watched, watched_column, ARRAY[watched_column], updates);
$$;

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

-- Removes a column's triggers and leaves the schema. Version 1's uninstall SQL calls it.
CREATE OR REPLACE FUNCTION bloom_guard.unwatch(watched regclass, watched_column name)
RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET client_min_messages = warning AS $$
DECLARE
    logger regprocedure;
BEGIN
    FOR logger IN SELECT DISTINCT tgfoid FROM bloom_guard.sources s
                    JOIN pg_trigger ON tgrelid = watched AND tgfoid = to_regproc('bloom_guard.log_' || s.id)
                   WHERE key_column = watched_column
    LOOP
        EXECUTE format('DROP FUNCTION %s CASCADE', logger);
    END LOOP;
END $$;

-- Version 1's trigger functions ran their table's casts as the installer.
IF to_regproc('bloom_guard.fingerprint') IS NOT NULL THEN
    DROP FUNCTION bloom_guard.fingerprint;
    PERFORM bloom_guard.write_logger(s) FROM bloom_guard.sources s
      JOIN pg_proc p ON p.oid = to_regproc('bloom_guard.log_' || s.id) AND pg_has_role(proowner, 'USAGE');
END IF;
PERFORM bloom_guard.secure();
FOR i IN 1..cardinality(carried_ids) LOOP
    PERFORM bloom_guard.keep_fingerprints(carried_ids[i], carried_prints[i * 2 - 1], carried_prints[i * 2]);
END LOOP;
PERFORM bloom_guard.hide_from_publications(false);
END shared;

PERFORM bloom_guard.key_kind('"products"', ARRAY['id']::name[], false, false);
PERFORM bloom_guard.watch_key('"products"', 'id', ARRAY['id']::name[], true);
EXIT;
EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
    IF clock_timestamp() > deadline THEN
        RAISE lock_not_available USING MESSAGE = 'bloom-guard got no lock within 30 seconds, and'
            ' changed nothing. Fix: end the long transactions in pg_stat_activity, or try later';
    END IF;
    PERFORM pg_sleep(0.2 + random() * 0.4);
END;
END LOOP;
PERFORM set_config('lock_timeout', lock_timeout, true),
        set_config('client_min_messages', messages, true), set_config('bloom_guard.lock_by', '', true);
END
$bloom_guard$;
