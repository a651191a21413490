-- Moves a shard to a new stamp and cursor.
-- KEYS: the stamp, the cursor, a key that never exists, then the entries to delete.
-- ARGV: the generation that the caller saw, the new stamp, the new cursor, and the sequence number
-- that the caller saw, which is left out to start a new generation.

-- A write that changes nothing. It fails on a read-only server. On a full one it succeeds, and a
-- script that has begun to write may go on.
redis.call('DEL', KEYS[3])

local function parse(stamp)
    local generation, sequence = string.match(stamp or '', '^(%x+) %x+ (%x+)$')
    return generation, sequence and tonumber(sequence, 16)
end

local generation, sequence = parse(redis.call('MGET', KEYS[1])[1])
if ARGV[4] then
    local _, target = parse(ARGV[2])
    if generation ~= ARGV[1] or sequence < tonumber(ARGV[4]) or sequence >= target then
        return
    end
elseif generation and generation ~= ARGV[1] then
    return
end

for first = 4, #KEYS, 1000 do
    redis.call('DEL', unpack(KEYS, first, math.min(first + 999, #KEYS)))
end
redis.call('MSET', KEYS[1], ARGV[2], KEYS[2], ARGV[3])
