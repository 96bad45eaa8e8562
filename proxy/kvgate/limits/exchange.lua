-- Adds one gate's reports to its tenants' totals, and takes each claim that fits under its ceilings.
-- It runs as one step, so two gates never take the same room. messages.py describes the messages.
local gate, lease_ms, reports = ARGV[1], tonumber(ARGV[2]), cjson.decode(ARGV[3])
local clock = redis.call("TIME") -- The gates' clocks need not agree.
local now_ms = clock[1] * 1000 + math.floor(clock[2] / 1000)
local MINUTE_MS, LONGEST_MS = 60000, 1e12

local function fits(claim, used)
  for name, want in pairs(claim) do
    if used[name] > want.ceiling then return false end
  end
  return true
end

local function exchange(key, report)
  local state = cjson.decode(redis.call("GET", key) or '{"buckets": {}, "leases": {}}')

  local elsewhere = 0
  state.leases[gate] = nil
  for holder, lease in pairs(state.leases) do
    if lease.until_ms > now_ms then elsewhere = elsewhere + lease.places else state.leases[holder] = nil end
  end
  local used, before = { places = elsewhere + report.places }, { places = elsewhere }

  for name, told in pairs(report.buckets) do
    local bucket = state.buckets[name]
    local kept = 0
    if bucket then
      kept = math.max(bucket.used - math.max(now_ms - bucket.at_ms, 0) * told.per_minute / MINUTE_MS, 0)
    end
    if bucket and not report.is_joining then
      used[name] = math.max(kept + told.taken, 0)
    else -- One of the two has missed something, and neither knows what the other has counted.
      used[name] = math.max(kept, told.used)
    end
    before[name] = used[name]
  end

  local taken = { places = 0, requests = 0, tokens = 0 }
  for _, claim in ipairs(report.claims) do
    if fits(claim, used) then
      for name, want in pairs(claim) do
        used[name], taken[name] = used[name] + want.amount, taken[name] + want.amount
      end
    end
  end

  if used.places > elsewhere then
    state.leases[gate] = { places = used.places - elsewhere, until_ms = now_ms + lease_ms }
  end
  local keep_ms = math.max(redis.call("PTTL", key), lease_ms)
  for name, told in pairs(report.buckets) do
    state.buckets[name] = { used = used[name], at_ms = now_ms }
    keep_ms = math.max(keep_ms, math.min(used[name] / told.per_minute * MINUTE_MS, LONGEST_MS))
  end
  redis.call("SET", key, cjson.encode(state), "PX", math.ceil(keep_ms))
  return cjson.encode({ before = before, taken = taken })
end

local replies = {}
for at, key in ipairs(KEYS) do
  replies[at] = exchange(key, reports[at])
end
return "[" .. table.concat(replies, ",") .. "]"
