-- Given `wanted`, as for `key.sql`: its verdict, and what the role may see of the table.
SELECT verdict.*,
       (SELECT has_column_privilege(c.oid, attnum, 'SELECT') FROM pg_attribute
         WHERE attrelid = c.oid AND attname = column_name) AS may_select,
       c.relrowsecurity AS has_row_security,
       row_security_active(c.oid) AS hides_rows
  FROM wanted LEFT JOIN pg_class c ON c.oid = table_oid, (
@key@
  ) verdict
