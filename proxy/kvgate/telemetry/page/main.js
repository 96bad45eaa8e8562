// Polls /status, and gives the verdict at the top of the page.

import { showBackends } from "./backends.js";
import { count, duration, html, percent, show, sum } from "./dom.js";
import { showModels, showRefusals, showWaiters } from "./requests.js";
import { showTimelines } from "./timelines.js";

const POLL_MS = 1000;
const TIMEOUT_MS = 5000;

const queued = (status) => sum(Object.values(status.queue), (waiting) => waiting.requests);
const oldestWait = (status) => Math.max(0, ...Object.values(status.queue).map((each) => each.oldest_wait_s));
const ended = (status) => sum(Object.values(status.recent), Number);
const recentShare = (status, ending) => percent(status.recent[ending] / ended(status));
const backendsOut = (status) => status.backends.filter((backend) => backend.state !== "up").length;

function whyOverloaded(status) {
  const { refused, late } = status.recent;
  if (!refused && !late) return `Work arrives faster than it is served. Waits reach ${duration(oldestWait(status))}.`;
  const shares = `${recentShare(status, "refused")} of requests were refused and ${recentShare(status, "late")} were late`;
  return `In the last 10 s, ${shares}.`;
}

// Each condition's title, tone and explanation.
const CONDITIONS = {
  healthy: ["Healthy", "good", () => "Nothing is waiting."],
  busy: ["Busy", "warn", (status) => `Requests are queueing, the oldest for ${duration(oldestWait(status))}.`],
  degraded: ["Degraded", "warn", (status) => `${backendsOut(status)} of ${status.backends.length} backends cannot serve.`],
  overloaded: ["Overloaded", "bad", whyOverloaded],
  failing: ["Failing", "bad", (status) => `In the last 10 s, ${recentShare(status, "failed")} of requests failed.`],
  down: ["No backend", "bad", () => "No engine can serve. Each one's reason is below."],
  stopping: ["Stopping", "warn", () => "Running requests are finishing, and new ones are turned away."],
};

function showVerdict(title, tone, explanation) {
  document.title = `${title} · kvgate`;
  document.getElementById("verdict").className = tone;
  // A screen reader speaks this whenever it is replaced.
  if (document.getElementById("condition").textContent !== title) show("condition", title);
  show("explanation", explanation);
}

function showFigures(status) {
  const pools = status.backends.flatMap((backend) => backend.pools).filter((pool) => pool.open);
  const size = sum(pools, (pool) => pool.pool_tokens);
  const used = sum(pools, (pool) => pool.held_tokens + pool.unexplained_tokens);
  const judged = status.has_levels;
  const figures = [
    ["Demand / capacity", `${status.demand_ratio.toFixed(1)}×`],
    ["KV in use", size ? percent(used / size) : "–"],
    ["Waiting", count(queued(status))],
    [judged ? "On time" : "Served", ended(status) ? recentShare(status, "on_time") : "–"],
  ];
  show("figures", figures.map(([name, value]) => html("div", {}, html("dt", {}, name), html("dd", {}, value))));
}

function showStatus(status) {
  const [title, tone, explain] = CONDITIONS[status.condition];
  const reload = status.last_reload_successful ? "" : " The last reload failed, so the old config is in use.";
  showVerdict(title, tone, explain(status) + reload);
  show("about", `${status.kvgate} · ${status.policy} policy · up ${duration(Math.max(1, status.uptime_s))}`);
  showFigures(status);
  showBackends(status.backends);
  showModels(status);
  showTimelines(status.history);
  showWaiters(status);
  showRefusals(status);
}

async function fetchStatus() {
  try {
    const reply = await fetch("status?history", { signal: AbortSignal.timeout(TIMEOUT_MS) });
    return reply.ok ? await reply.json() : null;
  } catch {
    return null;
  }
}

async function poll() {
  const status = await fetchStatus();
  setTimeout(poll, POLL_MS);
  document.body.classList.toggle("stale", !status);
  if (status) showStatus(status);
  else showVerdict("Unreachable", "bad", "The gate does not answer. These are the last figures that it gave.");
}

poll();
