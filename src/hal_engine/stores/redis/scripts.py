"""The format of the sessions in Redis, and the scripts that keep it whole.

A script must be given its keys beforehand, and an append cannot know which kind and owner the log had
until then. So each index is one sorted set, whose members sort as bytes and start with what is searched for:

    heads     hash   id -> kind NUL owner NUL time json
    by_kind   set    kind NUL time id
    by_owner  set    kind NUL owner NUL time id
    by_wake   set    id, scored by wake_at
    log:ID    list   the records

A server that evicts may drop any of these keys, so the head decides. A list or an index's member that no head
agrees with is removed when it is met. A head without its list is read with no records.
"""

import struct

import msgspec

from hal_engine.core.store import Head

FORMAT_VERSION = 1
SHARED_KEYS = ("heads", "by_kind", "by_owner", "by_wake")

_TIME_BYTES = 8


def index_prefix(*names: str) -> bytes:
    return "".join(f"{name}\0" for name in names).encode()


def sortable_time(time: float) -> bytes:
    """Encode a time as bytes that sort as the floats do, and that keep every bit."""
    bits = int.from_bytes(struct.pack(">d", time + 0.0))  # The sum turns -0.0 into 0.0.
    return (bits ^ (2**64 - 1 if time < 0 else 2**63)).to_bytes(_TIME_BYTES)


def encode_head(head: Head) -> bytes:
    return index_prefix(head.kind, head.owner) + sortable_time(head.updated_at) + msgspec.json.encode(head)


def decode_head(data: bytes) -> Head:
    return msgspec.json.decode(data.split(b"\0", 2)[2][_TIME_BYTES:], type=Head)


_MEMBERS = rf"""
local function members(head, id)
    local kind_end = head:find('\0', 1, true)
    local owner_end = head:find('\0', kind_end + 1, true)
    local place = head:sub(owner_end + 1, owner_end + {_TIME_BYTES}) .. id
    return head:sub(1, kind_end) .. place, head:sub(1, owner_end) .. place
end
"""

_PRELUDE = f"""{_MEMBERS}
local heads, by_kind, by_owner, by_wake, log = unpack(KEYS)
local id = ARGV[1]
local old_head = redis.call('HGET', heads, id)

local function unindex()
    if old_head then
        local of_kind, of_owner = members(old_head, id)
        redis.call('ZREM', by_kind, of_kind)
        redis.call('ZREM', by_owner, of_owner)
    end
    redis.call('ZREM', by_wake, id)
end
"""

APPEND = f"""{_PRELUDE}
local expected_length, head, wake_at = tonumber(ARGV[2]), ARGV[3], ARGV[4]
local listed = redis.call('LLEN', log)
if expected_length ~= (old_head and listed or 0) then return 0 end
-- The records go first: a full Redis refuses a script only at its first write, and only if that adds data.
-- They go in slices, since Lua's stack is small.
for first = 5, #ARGV, 1000 do
    redis.call('RPUSH', log, unpack(ARGV, first, math.min(first + 999, #ARGV)))
end
if listed > expected_length then redis.call('LTRIM', log, listed, -1) end -- Those had lost their head.
unindex()
local of_kind, of_owner = members(head, id)
redis.call('HSET', heads, id, head)
redis.call('ZADD', by_kind, 0, of_kind)
redis.call('ZADD', by_owner, 0, of_owner)
if wake_at ~= '' then redis.call('ZADD', by_wake, wake_at, id) end
return 1
"""

DELETE = f"""{_PRELUDE}
unindex()
redis.call('HDEL', heads, id)
redis.call('UNLINK', log)
"""

READ = """
local heads, log = unpack(KEYS)
local id, first, last = unpack(ARGV)
local head = redis.call('HGET', heads, id)
if not head then return {} end
if tonumber(last) < tonumber(first) then return {head, {}} end
return {head, redis.call('LRANGE', log, first, last)}
"""

# FIND and DUE return what they found, and the ids of the stale members that they removed.
FIND = f"""{_MEMBERS}
local heads, index = unpack(KEYS)
local scope, below, limit = unpack(ARGV)
local listed = redis.call('ZREVRANGEBYLEX', index, '(' .. scope .. below, '[' .. scope, 'LIMIT', 0, limit)
local found, stale = {{}}, {{}}
for _, member in ipairs(listed) do
    local id = member:sub(#scope + {_TIME_BYTES} + 1)
    local head, of_kind, of_owner = redis.call('HGET', heads, id)
    if head then of_kind, of_owner = members(head, id) end
    if member == of_kind or member == of_owner then
        table.insert(found, head)
    else
        redis.call('ZREM', index, member)
        table.insert(stale, id)
    end
end
return {{found, stale}}
"""

DUE = """
local heads, by_wake = unpack(KEYS)
local found, stale = {}, {}
for _, id in ipairs(redis.call('ZRANGEBYSCORE', by_wake, '-inf', ARGV[1], 'LIMIT', 0, ARGV[2])) do
    if redis.call('HEXISTS', heads, id) == 1 then
        table.insert(found, id)
    else
        redis.call('ZREM', by_wake, id)
        table.insert(stale, id)
    end
end
return {found, stale}
"""

DELETE_HEADLESS = """
for n, id in ipairs(ARGV) do
    if redis.call('HEXISTS', KEYS[1], id) == 0 then redis.call('UNLINK', KEYS[n + 1]) end
end
"""

CLAIM_FORMAT = """
-- Changes nothing, but makes a read-only replica fail at start-up and not at the first message.
-- As the script's first write, it also lets the next one through on a full server.
redis.call('PERSIST', KEYS[1])
redis.call('SET', KEYS[1], ARGV[1], 'NX')
return tonumber(redis.call('GET', KEYS[1]))
"""
