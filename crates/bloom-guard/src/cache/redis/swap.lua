-- KEYS: an entry. ARGV: what it must hold ('' for nothing), then its new content and its lifetime
-- in ms, or neither to delete it. MGET, unlike GET, reads a key of another type as nothing.
if (redis.call('MGET', KEYS[1])[1] or '') ~= ARGV[1] then
    return 0
end
if ARGV[2] then
    redis.call('SET', KEYS[1], ARGV[2], 'PX', ARGV[3])
else
    redis.call('DEL', KEYS[1])
end
return 1
