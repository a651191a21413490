-- Moves a shard to a new stamp and cursor.
-- KEYS: the stamp, the cursor, the count that `delete.lua` keeps, then the entries to delete.
-- ARGV: the generation that the caller saw, the new stamp, the new cursor, the number of batches
-- that came before, and the sequence number that the caller saw, which is left out to start a new
-- generation.
local stamp, batches = unpack(redis.call('MGET', KEYS[1], KEYS[3]))

-- This write fails on a read-only server. On a full one it succeeds, and a script that has begun to
-- write may go on.
redis.call('DEL', KEYS[3])
if (batches or '0') ~= ARGV[4] then
    return redis.error_reply('ERR some of the deletions were lost')
end

local function parse(stamp)
    local generation, sequence = string.match(stamp or '', '^(%x+) %x+ (%x+)$')
    return generation, sequence and tonumber(sequence, 16)
end

local generation, sequence = parse(stamp)
if ARGV[5] then
    local _, target = parse(ARGV[2])
    if generation ~= ARGV[1] or sequence < tonumber(ARGV[5]) or sequence >= target then
        return
    end
elseif generation and generation ~= ARGV[1] then
    return
end
if KEYS[4] then
    redis.call('DEL', unpack(KEYS, 4))
end
-- A namespace that no replica uses any more leaves nothing behind after 30 days.
redis.call('SET', KEYS[2], ARGV[3], 'EX', 2592000)
redis.call('SET', KEYS[1], ARGV[2], 'EX', 2592000)
