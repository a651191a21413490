DECLARE
    deadline CONSTANT timestamptz := clock_timestamp() + '@total_wait@';
    lock_timeout CONSTANT text := current_setting('lock_timeout');
    messages CONSTANT text := current_setting('client_min_messages');
    altered text;
BEGIN
SET LOCAL client_min_messages = warning;
-- Whoever waits for a lock holds up all who come later. So each attempt waits less than it takes
-- Postgres to call a deadlock, and then lets go of its locks for a while.
FOR attempt IN 1..1000 LOOP
BEGIN
PERFORM set_config('lock_timeout', least(attempt * 100, @longest_wait@)::text, true);
-- Replicas may do this at the same moment.
PERFORM pg_advisory_xact_lock(hashtextextended('bloom_guard.install', 0));
FOR altered IN SELECT unnest(@altered@) WHERE attempt > 1 LOOP
    -- It may have been autovacuum that was in the way. Outwait it while nobody is held up yet.
    SET LOCAL lock_timeout = '3s';
    EXECUTE format('LOCK %s IN SHARE UPDATE EXCLUSIVE MODE', altered);
    PERFORM set_config('lock_timeout', least(attempt * 100, @longest_wait@)::text, true);
END LOOP;

@work@
EXIT;
EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
    IF clock_timestamp() > deadline THEN
        RAISE lock_not_available USING MESSAGE = 'bloom-guard got no lock within @total_wait@, and'
            ' changed nothing. Fix: end the long transactions in pg_stat_activity, or try later';
    END IF;
    PERFORM pg_sleep(0.2 + random() * 0.4);
END;
END LOOP;
PERFORM set_config('lock_timeout', lock_timeout, true),
        set_config('client_min_messages', messages, true), set_config('bloom_guard.lock_by', '', true);
END
