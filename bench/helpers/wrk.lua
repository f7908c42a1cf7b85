-- POSTs BENCH_BODY, counts the replies that lack BENCH_EXPECT, and ends with one line of JSON.
wrk.method = "POST"
wrk.body = os.getenv("BENCH_BODY")

local expected = os.getenv("BENCH_EXPECT")
local threads = {}
refused, wrong = 0, 0

function setup(thread)
  table.insert(threads, thread)
end

function response(status, headers, body)
  if status == 503 then
    refused = refused + 1
  elseif status ~= 200 or not body:find(expected, 1, true) then
    wrong = wrong + 1
  end
end

function done(summary, latency)
  for _, thread in ipairs(threads) do
    refused, wrong = refused + thread:get("refused"), wrong + thread:get("wrong")
  end
  local errors = summary.errors
  print(string.format(
    '{"rate": %f, "p99_s": %f, "refused": %d, "failed": %d}',
    (summary.requests - refused) / summary.duration * 1e6,
    latency:percentile(99) / 1e6,
    refused,
    wrong + errors.connect + errors.read + errors.write + errors.timeout
  ))
end
