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

-- Lets a role follow the log.
CREATE OR REPLACE FUNCTION bloom_guard.grant_functions(role name) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format('GRANT USAGE ON SCHEMA bloom_guard TO %1$I; GRANT EXECUTE ON FUNCTION
        bloom_guard.coverage, bloom_guard.renew_epoch, bloom_guard.head, bloom_guard.poll,
        bloom_guard.prune, bloom_guard.log_health TO %1$I', role);
    PERFORM bloom_guard.secure();
END $$;
