// Each backend: its pools as bars, and its GPUs.

import { count, duration, gibibytes, html, percent, show } from "./dom.js";

const STATE_TONES = { up: "good", down: "bad", hung: "bad" };

/** Parts are [tone, amount]. Those that overflow the whole are cut off. */
function bar(label, whole, parts) {
  const segments = parts.map(([tone, amount]) =>
    html("div", { class: tone, style: { width: `${(100 * Math.max(0, amount)) / whole}%` } }),
  );
  return html("div", { class: "bar", role: "img", "aria-label": label }, segments);
}

const fact = (figure, words) => html("span", {}, html("b", {}, figure), ` ${words}`);

function pool(figures, named) {
  const used = figures.held_tokens + figures.unexplained_tokens;
  const peak = Math.max(used, figures.forecast_peak_tokens);
  const kept = figures.resident_sessions ? Math.max(0, figures.pool_tokens - figures.free_tokens - peak) : 0;
  const share = (tokens) => percent(tokens / figures.pool_tokens);
  return [
    bar(`${share(used)} in use, ${share(figures.free_tokens)} free`, figures.pool_tokens, [
      ["held", figures.held_tokens],
      ["foreign", figures.unexplained_tokens],
      ["forecast", peak - used],
      ["kept", kept],
    ]),
    html(
      "p",
      { class: "facts" },
      named && html("b", {}, `Engine ${figures.engine}`),
      fact(share(used), `of ${count(figures.pool_tokens)} tokens in use`),
      fact(share(peak), "at peak"),
      fact(count(figures.free_tokens), "free"),
      fact(count(figures.running_requests), "running"),
      fact(duration(figures.prefill_backlog_s), "prefill backlog"),
      figures.preemptions != null && fact(count(figures.preemptions), "preemptions"),
    ),
  ];
}

/** What sessions keep of the largest tier, and where the engine's hits came from. */
function sessions(figures) {
  const { resident_sessions: residents, working_set_tokens: kept, host_working_set_tokens: onHost } = figures;
  const { host_tier_tokens: tier, host_hit_tokens: hostHits, session_hit_rate: hitRate } = figures;
  if (!residents && !tier) return [];
  const size = Math.max(figures.pool_tokens, tier ?? 0);
  const words = `of ${count(size)} tokens ${tier ? "with the host tier " : ""}kept for sessions`;
  return [
    tier != null &&
      bar(`${percent(kept / size)} ${words}`, size, [
        ["kept", kept - onHost],
        ["host", onHost],
      ]),
    html(
      "p",
      { class: "facts" },
      fact(percent(kept / size), words),
      tier != null && fact(count(onHost), "in host memory alone"),
      fact(count(residents), residents === 1 ? "resident session" : "resident sessions"),
      hitRate != null && fact(percent(hitRate), "hit rate"),
      hostHits > 0 && fact(percent(hostHits / (hostHits + figures.cache_hit_tokens)), "of hits from the host"),
    ),
  ];
}

function gpu({ uuid, name, total_bytes: total, free_bytes: free }) {
  const words = `free of ${gibibytes(total)} on ${name || "GPU"} (${uuid.slice(0, 12)})`;
  return html(
    "div",
    {},
    html("p", { class: "facts" }, fact(gibibytes(free), words)),
    bar(`${percent(1 - free / total)} in use`, total, [["foreign", total - free]]),
  );
}

function notes({ reason, scrape_problem: problem, scratch }) {
  const lines = [reason, problem && `Metrics: ${problem}`];
  if (!reason) {
    const known = scratch.headroom_bytes != null;
    lines.push(`GPU memory for spikes: ${known ? gibibytes(scratch.headroom_bytes) : "unknown"} (${scratch.source})`);
  }
  return lines.filter(Boolean).map((line) => html("p", { class: "note" }, line));
}

function backend(status) {
  const { name, state, kind, version, models, pools, scratch } = status;
  const engine = [kind, version].filter(Boolean).join(" ");
  const served = models.length > 3 ? [...models.slice(0, 3), `${models.length - 3} more`] : models;
  return html(
    "div",
    { class: "backend" },
    html(
      "div",
      { class: "title" },
      html("b", {}, name),
      html("span", { class: `badge ${STATE_TONES[state] ?? "warn"}` }, state.replaceAll("_", " ")),
      html("span", { class: "note" }, [engine, ...served].filter(Boolean).join(" · ")),
    ),
    pools.filter((each) => each.open).flatMap((each) => [...pool(each, pools.length > 1), ...sessions(each)]),
    scratch.gpus.length > 0 && html("div", { class: "gpus" }, scratch.gpus.map(gpu)),
    notes(status),
  );
}

export const showBackends = (backends) => show("backends", backends.map(backend));
