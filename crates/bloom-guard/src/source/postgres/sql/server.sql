-- What the catalog says of the server, the role and the installed schema. It needs nothing
-- installed, and gives one row.
WITH functions AS (
    SELECT p.oid, proname, prosecdef, has_schema_privilege(n.oid, 'USAGE') AND has_function_privilege(p.oid, 'EXECUTE') AS may_run
      FROM pg_proc p JOIN pg_namespace n ON n.oid = pronamespace WHERE nspname = 'bloom_guard'
), needed (name) AS (
    SELECT unnest('{coverage,renew_epoch,head,follow,prune}'::text[])
)
SELECT pg_postmaster_start_time()::text AS started_at,
       current_user::text AS role,
       pg_is_in_recovery() AS standby,
       current_setting('server_version_num')::int AS server_version,
       getdatabaseencoding() = 'UTF8' AS is_utf8,
       EXISTS (SELECT FROM functions) AS is_installed,
       -- The role may not read `state`, so this goes by a function that came with version 3.
       EXISTS (SELECT FROM functions WHERE proname = 'prune_if_overdue') AS is_current,
       has_function_privilege('pg_catalog.pg_control_system()', 'EXECUTE') AS may_identify,
       coalesce((
@missing@
       ), (SELECT 'the function bloom_guard.' || name FROM needed
            WHERE name NOT IN (SELECT proname FROM functions) LIMIT 1)) AS missing,
       (SELECT bool_and(may_run) FROM functions JOIN needed ON name = proname) AS may_follow,
       (SELECT min(proname::text) FROM functions
         WHERE prosecdef AND has_function_privilege('public', oid, 'EXECUTE')) AS public_function,
       (SELECT min(pubname::text) FROM pg_publication WHERE puballtables) AS publication
