// The banner: one word for the gate, why, what to do, and the figures behind that.

import { advice, enginesNeeded, neediestFirst, shortfall } from "./capacity.js";
import { count, duration, html, percent, plural, show, sum } from "./dom.js";

const queued = (status) => sum(Object.values(status.queue), (waiting) => waiting.requests);
const oldestWait = (status) => Math.max(0, ...Object.values(status.queue).map((each) => each.oldest_wait_s));
const longestWait = (status) =>
  Math.max(oldestWait(status), ...status.history.slice(-60).map((sample) => sample.oldest_wait_s));
const openPools = (status) => status.backends.flatMap((backend) => backend.pools).filter((pool) => pool.open);
const backendsOut = (status) => status.backends.filter((backend) => backend.state !== "up").length;
const ended = ({ on_time: served, late, refused, failed }) => served + late + refused + failed;
const share = ({ last_minute: minute }, ending) => percent(minute[ending] / ended(minute));
const waits = (status) => `In the last minute, waits reached ${duration(longestWait(status))}.`;

function whyOverloaded(status) {
  const endings = ["refused", "late"].filter((ending) => status.last_minute[ending]);
  if (!endings.length) return waits(status);
  const shares = endings.map((ending, index) => `${share(status, ending)}${index ? "" : " of requests"} were ${ending}`);
  return `In the last minute, ${shares.join(" and ")}.`;
}

// Each condition's title, tone and explanation.
const CONDITIONS = {
  healthy: ["Healthy", "good", () => "In the last minute, no request has queued for long."],
  busy: ["Busy", "warn", waits],
  degraded: ["Degraded", "warn", (status) => `${backendsOut(status)} of ${status.backends.length} backends cannot serve.`],
  overloaded: ["Overloaded", "bad", whyOverloaded],
  failing: ["Failing", "bad", (status) => `In the last minute, ${share(status, "failed")} of requests failed.`],
  down: ["No backend", "bad", () => "No engine can serve. Each one's reason is below."],
  stopping: ["Stopping", "warn", () => "Running requests are finishing, and new ones are turned away."],
};

function capacity(status, model) {
  if (!model || status.condition === "down") return null;
  if (shortfall(model) > 0) return `${model.model} ${model.engines ? "" : "has "}${advice(model)}.`;
  return status.condition === "overloaded" && "The engines are enough for the load as it is now.";
}

function remarks(status) {
  const { waiting_sessions: sessions, last_minute: minute } = status;
  const hasTier = openPools(status).some((pool) => pool.host_tier_tokens);
  return [
    sessions > 0 && `${plural(sessions, "session waits", "sessions wait")} for room in the cache.`,
    sessions > 0 && !hasTier && "A cache tier in host memory would keep more of them.",
    minute.limited > 0 && `${plural(minute.limited, "request was", "requests were")} refused at a tenant's own limit.`,
    !status.last_reload_successful && "The last reload failed, so the old config is in use.",
  ];
}

function room(pools) {
  if (!pools.length) return "–";
  const free = sum(pools, (pool) => pool.free_tokens) / sum(pools, (pool) => pool.pool_tokens);
  return free < 0.005 ? "Full" : `${percent(free)} free`;
}

/** Only what had a service level can have been on time. */
function service(status) {
  const minute = status.last_minute;
  const onTime = minute.on_time - minute.unjudged;
  if (!status.has_levels && !onTime && !minute.late) return ["Longest wait", duration(longestWait(status))];
  const judged = ended(minute) - minute.unjudged;
  return ["On time", judged ? percent(onTime / judged) : "–"];
}

export function showBanner(title, tone, explanation, action) {
  document.title = `${title} · kvgate`;
  document.getElementById("verdict").className = tone;
  show("condition", title);
  show("advice", action);
  show("explanation", explanation);
}

export function showVerdict(status) {
  const [title, tone, explain] = CONDITIONS[status.condition];
  const [model] = neediestFirst(status.models);
  showBanner(title, tone, [explain(status), ...remarks(status)].filter(Boolean).join(" "), capacity(status, model));
  const figures = [
    ["Engines needed / up", model?.engines ? `${enginesNeeded(model)} / ${model.engines}` : "– / 0"],
    ["KV cache", room(openPools(status))],
    ["Waiting", count(queued(status))],
    ["Refused, last minute", count(status.last_minute.refused + status.last_minute.limited)],
    service(status),
  ];
  show("figures", figures.map(([name, value]) => html("div", {}, html("dt", {}, name), html("dd", {}, value))));
}
