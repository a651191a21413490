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
                   -- Whoever may run `poll` gets `follow`, so an upgrade from version 1 keeps its roles.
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
