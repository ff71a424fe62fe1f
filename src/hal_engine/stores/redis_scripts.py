"""The format of the sessions in Redis, and the scripts that keep it whole.

A script must be given its keys beforehand, and an append cannot know which kind and owner the log had
until then. So each index is one sorted set, whose members sort as bytes and start with what is searched for:

    heads     hash   id -> kind NUL owner NUL time json
    by_kind   set    kind NUL time id
    by_owner  set    kind NUL owner NUL time id
    by_wake   set    id, scored by wake_at
    log:ID    list   the records
"""

import struct

import msgspec

from hal_engine.core.store import Head

FORMAT_VERSION = 1
SHARED_KEYS = ("heads", "by_kind", "by_owner", "by_wake")

_TIME_BYTES = 8


def scope(*names: str) -> bytes:
    return "".join(f"{name}\0" for name in names).encode()


def sortable(time: float) -> bytes:
    """Bytes that sort as the floats do, and keep every bit."""
    bits = int.from_bytes(struct.pack(">d", time + 0.0))  # The sum turns -0.0 into 0.0.
    return (bits ^ (2**64 - 1 if time < 0 else 2**63)).to_bytes(_TIME_BYTES)


def encode_head(head: Head) -> bytes:
    return scope(head.kind, head.owner) + sortable(head.updated_at) + msgspec.json.encode(head)


def decode_head(data: bytes) -> Head:
    return msgspec.json.decode(data.split(b"\0", 2)[2][_TIME_BYTES:], type=Head)


_PRELUDE = rf"""
local heads, by_kind, by_owner, by_wake, log = unpack(KEYS)
local id = ARGV[1]

local function members(head)
    local kind_end = head:find('\0', 1, true)
    local owner_end = head:find('\0', kind_end + 1, true)
    local place = head:sub(owner_end + 1, owner_end + {_TIME_BYTES}) .. id
    return head:sub(1, kind_end) .. place, head:sub(1, owner_end) .. place
end

local function unindex()
    local head = redis.call('HGET', heads, id)
    if head then
        local of_kind, of_owner = members(head)
        redis.call('ZREM', by_kind, of_kind)
        redis.call('ZREM', by_owner, of_owner)
    end
    redis.call('ZREM', by_wake, id)
end
"""

APPEND = f"""{_PRELUDE}
local expected_length, head, wake_at = tonumber(ARGV[2]), ARGV[3], ARGV[4]
if redis.call('LLEN', log) ~= expected_length then return 0 end
-- The records go first: a full Redis refuses a script only at its first write, and only if that adds data.
-- They go in slices, since Lua's stack is small.
for first = 5, #ARGV, 1000 do
    redis.call('RPUSH', log, unpack(ARGV, first, math.min(first + 999, #ARGV)))
end
unindex()
local of_kind, of_owner = members(head)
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

FIND = f"""
local heads, index = unpack(KEYS)
local scope, below, limit = unpack(ARGV)
local found = redis.call('ZREVRANGEBYLEX', index, '(' .. scope .. below, '[' .. scope, 'LIMIT', 0, limit)
for n, member in ipairs(found) do
    found[n] = redis.call('HGET', heads, member:sub(#scope + {_TIME_BYTES} + 1))
end
return found
"""

DUE = "return redis.call('ZRANGEBYSCORE', KEYS[1], '-inf', ARGV[1], 'LIMIT', 0, ARGV[2])"

CLAIM = """
local format = redis.call('GET', KEYS[1])
if not format then redis.call('SET', KEYS[1], ARGV[1]) end
-- Changes nothing, but makes a read-only replica fail at start-up and not at the first message.
redis.call('PERSIST', KEYS[1])
return tonumber(format or ARGV[1])
"""
