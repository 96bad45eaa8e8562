// The four timelines, drawn as SVG from the gate's own history.

import { count, duration, html, percent, show, sum, svg } from "./dom.js";

const WIDTH = 1000;
const HEIGHT = 100;
const SHORTEST_WINDOW_S = 30;
const COLUMNS = 60;
const LONGEST_BRIDGE_S = 10;

const ofPool = (field) => (sample) => (sample.pool_tokens ? sample[field] / sample.pool_tokens : null);
const taken = (sample) => (sample.pool_tokens ? 1 - sample.free_tokens / sample.pool_tokens : null);
const keepsSessions = (sample) => sample.resident_sessions > 0;
const field = (name) => (sample) => sample[name];
/** With no service levels, not even the legend may say "on time". */
const ending = (label, tone, value) => ({ label, tone, value, onlyIf: value });

const TIMELINES = [
  {
    title: "KV use",
    format: percent,
    top: 1,
    draw: areas,
    series: [
      { label: "With sessions", tone: "kept", value: taken, onlyIf: keepsSessions },
      { label: "Forecast", tone: "forecast", value: ofPool("forecast_peak_tokens") },
      { label: "In use", tone: "held", value: ofPool("used_tokens") },
    ],
  },
  {
    title: "Queue",
    format: count,
    leastTop: 4,
    draw: areas,
    series: [
      { label: "Waiting", tone: "warn", value: field("queued") },
      { label: "Running", tone: "held", value: field("running"), lineOnly: true },
    ],
  },
  {
    title: "Latency",
    format: duration,
    leastTop: 0.1,
    roundUp: roundUpSeconds,
    draw: areas,
    series: [
      { label: "First token, p95", tone: "slow", value: field("first_token_p95_s") },
      { label: "Median", tone: "held", value: field("first_token_p50_s"), lineOnly: true },
      { label: "Oldest wait", tone: "warn", value: field("oldest_wait_s"), lineOnly: true },
    ],
  },
  {
    title: "Requests a second",
    format: count,
    leastTop: 2,
    draw: stackedColumns,
    series: [
      ending("Served", "held", field("unjudged")),
      ending("On time", "good", (sample) => sample.on_time - sample.unjudged),
      ending("Late", "warn", field("late")),
      ending("Refused", "bad", field("refused")),
      ending("Limited", "slow", field("limited")),
      ending("Failed", "failed", field("failed")),
    ],
  },
];

/** The next value whose half is round too, since the middle grid line shows it. */
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 4, 6, 8, 10].find((step) => step * power >= value);
}

function roundUpSeconds(seconds) {
  const unit = seconds > 3600 ? 3600 : seconds > 60 ? 60 : 1;
  return unit * roundUp(seconds / unit);
}

const topOf = (timeline, values) =>
  timeline.top ?? (timeline.roundUp ?? roundUp)(Math.max(timeline.leastTop, ...values));

/** Runs of samples that one line may join: it must not suggest figures for a long gap. */
function unbroken(samples) {
  const runs = [];
  for (const sample of samples) {
    if (!runs.length || sample.at - runs.at(-1).at(-1).at > LONGEST_BRIDGE_S) runs.push([]);
    runs.at(-1).push(sample);
  }
  return runs;
}

function areas(timeline, samples, x) {
  const known = timeline.series.map(({ value }) => samples.filter((sample) => value(sample) != null));
  const top = topOf(timeline, timeline.series.flatMap(({ value }, index) => known[index].map(value)));
  const shapes = timeline.series.flatMap(({ tone, value, lineOnly }, index) =>
    unbroken(known[index]).flatMap((run) => {
      const points = run.map((sample) => [x(sample), HEIGHT * (1 - Math.min(1, value(sample) / top))]);
      const outline = [[points[0][0], HEIGHT], ...points, [points.at(-1)[0], HEIGHT]];
      return [
        !lineOnly && svg("polygon", { class: tone, points: outline.join(" ") }),
        svg("polyline", { class: tone, points: [points[0], ...points].join(" ") }), // a lone point is a dot
      ];
    }),
  );
  return { top, shapes };
}

function stackedColumns(timeline, samples, x, windowS) {
  const columnS = Math.ceil(windowS / COLUMNS);
  const groups = new Map();
  for (const sample of samples) {
    const column = Math.floor(sample.at / columnS);
    groups.set(column, [...(groups.get(column) ?? []), sample]);
  }
  const columns = [...groups].map(([column, group]) => ({
    left: x({ at: column * columnS }),
    rates: timeline.series.map(({ value }) => sum(group, value) / group.length),
  }));
  const top = topOf(timeline, columns.map(({ rates }) => sum(rates, Number)));
  const width = (0.8 * WIDTH * columnS) / windowS;
  const shapes = columns.flatMap(({ left, rates }) => {
    let y = HEIGHT;
    return rates.map((rate, index) => {
      const height = (HEIGHT * rate) / top;
      y -= height;
      return rate > 0 && svg("rect", { class: timeline.series[index].tone, x: left, y, width, height });
    });
  });
  return { top, shapes };
}

function card(all, samples, now, windowS) {
  const timeline = { ...all, series: all.series.filter(({ onlyIf }) => !onlyIf || samples.some(onlyIf)) };
  const x = (sample) => WIDTH * (1 - (now - sample.at) / windowS);
  const { top, shapes } = timeline.draw(timeline, samples, x, windowS);
  const legend = timeline.series.map(({ label, tone }) => html("li", { class: tone }, label));
  const scale = [timeline.format(top), timeline.format(top / 2), "0"];
  const frame = { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none" };
  return html(
    "section",
    { class: "card" },
    html("div", { class: "heading" }, html("h2", {}, timeline.title), html("ul", { class: "legend" }, legend)),
    html(
      "div",
      { class: "plot" },
      html("div", { class: "scale" }, scale.map((text) => html("span", {}, text))),
      svg("svg", { ...frame, role: "img", "aria-label": timeline.title }, shapes),
      html("div", { class: "axis" }, html("span", {}, `${duration(windowS)} ago`), html("span", {}, "now")),
    ),
  );
}

export function showTimelines({ history }) {
  const now = history.at(-1)?.at ?? 0;
  const windowS = Math.max(SHORTEST_WINDOW_S, now - (history[0]?.at ?? 0));
  show("timelines", TIMELINES.map((timeline) => card(timeline, history, now, windowS)));
}
