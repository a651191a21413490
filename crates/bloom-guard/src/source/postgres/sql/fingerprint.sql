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
