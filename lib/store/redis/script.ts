import { createHash } from 'node:crypto';
import { MAX_TURNS, UNLIMITED } from '../store.js';

export const Verb = {
  acquire: 1,
  claim: 2,
  renew: 3,
  release: 4,
  record: 5,
  inspect: 6,
  evict: 7,
  forget: 8,
} as const;
export type Verb = (typeof Verb)[keyof typeof Verb];

/** The first element of a reply that is a list. */
export const Tag = { contended: 1, busy: 2, done: 3, info: 4, failed: 5 } as const;

export type Reply =
  | number
  | [typeof Tag.contended, fence: number]
  | [typeof Tag.busy, holder: string]
  | [typeof Tag.done, record: string]
  | [typeof Tag.info, holder: string, holders: number, leaseLeft: number, places: number]
  | [typeof Tag.failed, message: string];

/** Records past this many bytes go in another call, so that none keeps Redis or the socket long. */
export const BATCH_BYTES = 1 << 20;

/*
 * Runs a batch of n operations.
 *
 * KEYS  the fence mark; n keys; their n queues; a set of holders for each operation that is not
 *       exclusive. Or, while a Cluster slot moves, one operation's key alone.
 * ARGV  the text before and after a token's id; the prefix of the wake-up channels; the command that
 *       publishes on them; the highest fence that the caller knows; the operations as one flat JSON
 *       list of (verb, id, permits, milliseconds, turns, waited); a record for each `record`.
 * Reply one `Reply` for each operation, or fewer if they grew large: the rest has not run.
 *
 * docs/architecture.md describes the stored values.
 */
const BODY = `
local call, try = redis.call, redis.pcall
local ops = cjson.decode(ARGV[6])
local count = #ops / 6
local alone = #KEYS == 1
local crowded = not alone and call('EXISTS', unpack(KEYS, count + 2, 2 * count + 1)) > 0
local now, mark
local replyBytes = 0

local function micros()
  if not now then
    local time = call('TIME')
    now = time[1] * 1e6 + time[2]
  end
  return now
end

-- Reserves fences and returns the first. The clock keeps them rising when the mark is lost.
local function reserve(turns)
  mark = mark or math.max(tonumber(call('GET', KEYS[1])) or 0, tonumber(ARGV[5]), micros())
  mark = mark + turns
  return mark - turns + 1
end

-- A key of another type reads as an empty string, which is neither a token nor a record.
local function read(key)
  local value = try('GET', key)
  if type(value) ~= 'table' then return value end
  if not string.find(value.err, 'WRONGTYPE') then error(value) end
  return ''
end

local function parse(token)
  local process, id, permits = string.match(token, '^held:([^:]+):([^:]+):(%d+):')
  return process, id, tonumber(permits)
end

local function sharedLimit(value)
  return value and tonumber(string.match(value, '^shared:(%d+)$'))
end

local function holds(value, holders, token)
  if not holders then return value == token end
  return sharedLimit(value) and (tonumber(call('ZSCORE', holders, token)) or 0) > micros() / 1000
end

-- How many hold the key, and the smallest number of permits among them.
local function occupancy(value, holders, permits)
  if not value then return 0, ${UNLIMITED} end
  local limit = sharedLimit(value)
  if not limit then return 1, 1 end
  if not holders then return limit == ${UNLIMITED} and 1 or limit, limit end
  call('ZREMRANGEBYSCORE', holders, '-inf', math.floor(micros() / 1000))
  if permits > limit then
    limit = ${UNLIMITED}
    for _, token in ipairs(call('ZRANGE', holders, 0, -1)) do
      limit = math.min(limit, (select(3, parse(token))))
    end
  end
  return call('ZCARD', holders), limit
end

-- A shared key lives as long as its last holder, so that it keeps other clients out.
local function expireWithHolders(key, holders)
  local last = call('ZRANGE', holders, -1, -1, 'WITHSCORES')[2]
  if not last then return call('DEL', key) end
  call('PEXPIREAT', key, last)
  call('PEXPIREAT', holders, last)
end

local function holdShared(key, holders, token, ms, comparison)
  call('ZADD', holders, comparison, math.ceil(micros() / 1000) + ms, token)
  expireWithHolders(key, holders)
end

-- False if the waiter's process no longer listens. A user who may not publish leaves it to poll.
local function wake(token)
  local process, id = parse(token)
  return try(ARGV[4], ARGV[3] .. process, id) ~= 0
end

-- Calls the waiters at the front that fit in, and tells whether "me" is one of them. A called
-- place keeps the key for half a second; its score becomes that deadline, negated to stay in front.
local function advance(queue, taken, limit, me)
  local index, admitted = 0, false
  while taken + index < limit do
    local place = call('ZRANGE', queue, index, index, 'WITHSCORES')
    local token, score = place[1], tonumber(place[2])
    if not token then break end
    local permits = select(3, parse(token))
    if taken + index >= permits then break end
    local stays = token == me or -score > micros()
    if not stays and score > 0 and wake(token) then
      call('ZADD', queue, -(micros() + 500000), token)
      stays = true
    end
    if stays then
      admitted = admitted or token == me
      index, limit = index + 1, math.min(limit, permits)
    else
      call('ZREM', queue, token)
    end
  end
  return admitted
end

-- "waited" is in microseconds, and negative for a caller that takes no place in the queue.
local function acquire(key, queue, holders, token, permits, ms, turns, waited, once)
  local queued = crowded and call('EXISTS', queue) == 1
  local value = not (queued or holders or full) and try('SET', key, token, 'NX', 'GET', 'PX', ms)
  if not (queued or holders or full or value) then return reserve(turns) end
  if type(value) ~= 'string' then value = read(key) end
  if once and value and not parse(value) then
    if queued then call('ZREM', queue, token) end
    replyBytes = replyBytes + #value
    return { ${Tag.done}, value }
  end
  if full then error({ err = 'OOM' }) end

  local taken, limit = occupancy(value, holders, permits)
  if not holds(value, holders, token) then
    local fits = taken < math.min(limit, permits)
    local score = queued and tonumber(call('ZSCORE', queue, token))
    local called = score and score < 0
    if not fits or (queued and not called) then
      if called or not score then call('ZADD', queue, micros() - math.max(waited, 0), token) end
      if not (queued and advance(queue, taken, limit, token)) then
        if waited < 0 then call('ZREM', queue, token) else call('PEXPIRE', queue, 30000) end
        crowded = true
        local holder = holders and call('ZRANGE', holders, 0, 0)[1] or value or ''
        return { ${Tag.busy}, parse(holder) and holder or '' }
      end
    end
  end

  if holders then
    if not value then call('DEL', holders) end
    call('SET', key, string.format('shared:%d', math.min(limit, permits)))
    holdShared(key, holders, token, ms, 'GT')
  else
    call('SET', key, token, 'PX', ms)
  end
  if not queued then return reserve(turns) end
  call('ZREM', queue, token)
  if call('EXISTS', queue) == 0 then return reserve(turns) end
  return { ${Tag.contended}, reserve(${MAX_TURNS}) }
end

-- "raise" lifts the fence mark to the highest fence that the caller knows.
local function renew(key, holders, token, ms, raise)
  if not holds(read(key), holders, token) then return 0 end
  if holders then holdShared(key, holders, token, ms, 'GT') else call('PEXPIRE', key, ms, 'GT') end
  if raise > 0 then reserve(1) end
  return 1
end

local function release(key, holders, token, keepFor)
  if not holds(read(key), holders, token) then return 0 end
  if not holders then
    if keepFor == '0' then call('DEL', key) else call('PEXPIRE', key, keepFor) end
  elseif keepFor == '0' then
    call('ZREM', holders, token)
    expireWithHolders(key, holders)
  else
    holdShared(key, holders, token, keepFor, 'CH')
  end
  return 1
end

-- A record is written over its own claim, over nothing, or again so that a replica confirms it.
local function record(key, queue, token, retention, text)
  local value = read(key)
  if value and value ~= token and value ~= text then return 0 end
  call('SET', key, text, 'PX', retention)
  if crowded then
    for _, waiter in ipairs(call('ZRANGE', queue, 0, -1)) do wake(waiter) end
    call('DEL', queue)
  end
  return value == token and 1 or 0
end

local function holdersOf(key, holders)
  local value = read(key)
  if not sharedLimit(value) then return { value or nil } end
  return call('ZRANGE', holders, math.floor(micros() / 1000), '+inf', 'BYSCORE')
end

local function inspect(key, queue, holders)
  local tokens, places = holdersOf(key, holders), 0
  if not tokens[1] then return 0 end
  for _, token in ipairs(call('ZRANGE', queue, 0, -1)) do
    if parse(token) ~= parse(ARGV[1] .. '0:0:') then places = places + 1 end
  end
  return { ${Tag.info}, parse(tokens[1]) and tokens[1] or '', #tokens, call('PTTL', key), places }
end

-- Holders may not listen on this slot's channel, so this rare notice goes to the whole Cluster.
local function evict(key, holders, channelPrefix)
  local told = {}
  for _, token in ipairs(holdersOf(key, holders)) do
    local process = parse(token)
    if process and not told[process] then
      told[process] = try('PUBLISH', channelPrefix .. process, '!' .. key)
    end
  end
  call('DEL', holders)
  return call('DEL', key)
end

local function forget(key)
  local value = read(key)
  local done = value == 'processed' or (value and string.find(value, '^done:%d+:'))
  return done and call('DEL', key) or 0
end

local replies, freed = {}, {}
local nextKey, nextText = 2 * count + 2, 7
for i = 1, count do
  local verb, id, permits, ms, turns, waited = unpack(ops, 6 * i - 5, 6 * i)
  local key, queue, holders = KEYS[alone and 1 or 1 + i], KEYS[1 + count + i], nil
  if permits > 1 then
    holders, nextKey = KEYS[nextKey], nextKey + 1
  end
  local token = ARGV[1] .. id .. ARGV[2]
  local ok, reply
  if verb <= ${Verb.claim} then
    ok, reply = pcall(acquire, key, queue, holders, token, permits, ms, turns, waited, verb == ${Verb.claim})
  elseif verb == ${Verb.release} then
    ok, reply = pcall(release, key, holders, token, ms)
  elseif verb == ${Verb.renew} then
    ok, reply = pcall(renew, key, holders, token, ms, turns)
  elseif verb == ${Verb.record} then
    ok, reply = pcall(record, key, queue, token, ms, ARGV[nextText])
    nextText = nextText + 1
  elseif verb == ${Verb.inspect} then
    ok, reply = pcall(inspect, key, queue, holders)
  elseif verb == ${Verb.evict} then
    ok, reply = pcall(evict, key, holders, ARGV[nextText])
    nextText = nextText + 1
  else
    ok, reply = pcall(forget, key)
  end
  replies[i] = ok and reply or { ${Tag.failed}, type(reply) == 'table' and reply.err or reply }
  if crowded and (verb == ${Verb.release} or verb == ${Verb.evict}) then
    if try('ZREM', queue, token) == 1 or reply == 1 then freed[queue] = { key, holders, permits } end
  end
  if replyBytes > ${BATCH_BYTES} then break end
end

-- Last, so that a releasing process's next waiter has its place before the turn is given.
for queue, left in pairs(freed) do
  pcall(function()
    if call('EXISTS', queue) == 1 then advance(queue, occupancy(read(left[1]), left[2], left[3])) end
  end)
end
if mark then call('SET', KEYS[1], string.format('%d', mark)) end
return replies
`;

export interface Script {
  source: string;
  sha: string;
}

function script(header: string): Script {
  const source = header + BODY;
  return { source, sha: createHash('sha1').update(source).digest('hex') };
}

/** Redis refuses this one as a whole when its memory is full. */
export const SCRIPT = script('#!lua\nlocal full = false');

/** The one to send then: it grants nothing, and does the rest. */
export const SCRIPT_WHEN_FULL = script('#!lua flags=allow-oom\nlocal full = true');
