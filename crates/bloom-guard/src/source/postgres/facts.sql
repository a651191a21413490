-- What the catalog says of one table and column. It needs nothing installed, and gives one row.
SELECT current_user::text AS role,
       pg_is_in_recovery() AS standby,
       current_setting('server_version_num')::int AS server_version,
       (SELECT bool_and(has_schema_privilege(n.oid, 'USAGE') AND has_function_privilege(p.oid, 'EXECUTE'))
          FROM pg_proc p JOIN pg_namespace n ON n.oid = p.pronamespace
         WHERE n.nspname = 'bloom_guard'
           AND p.proname IN ('coverage', 'renew_epoch', 'head', 'poll', 'prune')
        HAVING count(DISTINCT p.proname) = 5) AS may_follow,
       c.relkind::text AS table_kind,
       has_table_privilege(c.oid, 'SELECT') AS may_select,
       c.relrowsecurity AS has_row_security,
       row_security_active(c.oid) AS hides_rows,
       c.relkind = 'r' AND EXISTS (SELECT FROM pg_inherits WHERE inhparent = c.oid) AS has_heirs,
       EXISTS (WITH RECURSIVE family (member) AS (
                   SELECT c.oid UNION ALL SELECT inhrelid FROM family JOIN pg_inherits ON inhparent = member)
               SELECT FROM family JOIN pg_foreign_table ON ftrelid = member) AS has_foreign_partitions,
       format_type(coalesce(nullif(t.typbasetype, 0), t.oid), NULL) AS column_type,
       a.attgenerated = 'v' AS is_virtual,
       NOT o.collisdeterministic AS has_loose_collation
  FROM wanted
  LEFT JOIN pg_class c ON c.oid = wanted.table_oid
  LEFT JOIN pg_attribute a ON a.attrelid = c.oid AND a.attname = wanted.column_name AND a.attnum > 0
  LEFT JOIN pg_type t ON t.oid = a.atttypid
  LEFT JOIN pg_collation o ON o.oid = a.attcollation
