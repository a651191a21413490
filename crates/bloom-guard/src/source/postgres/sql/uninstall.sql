EXIT WHEN to_regnamespace('bloom_guard') IS NULL;
@unwatch@
-- Takes back the columns that an install granted, unless the role has since come to read others too.
DECLARE
    statement text;
BEGIN
    FOR statement IN
        WITH granted AS (
            SELECT attrelid, attnum, attname, r.oid AS role
              FROM jsonb_to_recordset(obj_description(to_regclass('bloom_guard.sources'), 'pg_class')::jsonb)
                   AS listed (table_name text, column_name name, role_name name)
              JOIN pg_attribute ON (attrelid, attname) = (to_regclass(table_name), column_name)
              JOIN pg_roles r ON rolname = role_name)
        SELECT format('REVOKE SELECT (%I) ON %s FROM %s', attname, attrelid::regclass, role::regrole) FROM granted g
         WHERE NOT EXISTS (SELECT FROM pg_trigger JOIN pg_proc p ON p.oid = tgfoid
                            WHERE tgrelid = attrelid AND pronamespace = 'bloom_guard'::regnamespace)
           AND has_column_privilege(role, attrelid, attnum, 'SELECT')
           AND NOT EXISTS (SELECT FROM pg_attribute a
                            WHERE a.attrelid = g.attrelid AND a.attnum > 0 AND has_column_privilege(g.role, a.attrelid, a.attnum, 'SELECT')
                              AND (a.attrelid, a.attnum, g.role) NOT IN (SELECT attrelid, attnum, role FROM granted))
    LOOP
        EXECUTE statement;
    END LOOP;
END;
IF NOT EXISTS (SELECT FROM pg_trigger t JOIN pg_proc p ON p.oid = t.tgfoid
                WHERE pronamespace = 'bloom_guard'::regnamespace AND proname <> 'notice_tampering') THEN
    DROP SCHEMA bloom_guard CASCADE;
END IF;
