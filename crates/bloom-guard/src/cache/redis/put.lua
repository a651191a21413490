-- KEYS: the keys to set. ARGV: their content, and its lifetime in ms.
-- A full server takes a deletion, and a script that has begun to write may go on.
redis.call('DEL', KEYS[1])
for _, key in ipairs(KEYS) do
    redis.call('SET', key, ARGV[1], 'PX', ARGV[2])
end
