// The tables: what is asked of each model, who is waiting, and who was refused.

import { count, duration, html, show } from "./dom.js";

const ROWS = 8;

const WAITS = {
  none: "just arrived",
  turn: "its turn",
  memory: "KV memory",
  prefill: "prefill time",
  decode: "decode time",
  slots: "a sequence slot",
  scratch: "scratch memory",
  drain: "a larger request",
  share: "its tenant's share",
  backend: "a backend",
  session: "room for its session",
  slices: "its own slices",
  retry: "another try",
};

const badge = (tone, text) => html("span", { class: `badge ${tone}` }, text);

// A column is its title, its classes and its content.
const WHO = [
  ["Tenant", "name", (row) => row.tenant],
  ["Model", "name optional", (row) => row.model],
  ["Prompt", "number", (row) => count(row.prompt_tokens)],
];

function table(rows, columns, ifEmpty) {
  if (!rows.length) return html("p", { class: "empty" }, ifEmpty);
  const head = columns.map(([title, classes]) => html("th", { class: classes }, title));
  const cell = (row, [, classes, read]) => {
    const content = read(row);
    return html("td", { class: classes, ...(classes.includes("name") && { title: content }) }, content);
  };
  const body = rows.slice(0, ROWS).map((row) => html("tr", {}, columns.map((column) => cell(row, column))));
  return html("table", {}, html("thead", {}, html("tr", {}, head)), html("tbody", {}, body));
}

export function showModels({ models }) {
  const demand = (row) => badge(row.demand_ratio > 1 ? "bad" : "good", `${row.demand_ratio.toFixed(1)}×`);
  const columns = [
    ["Model", "name", (row) => row.model],
    ["Pools", "number optional", (row) => count(row.open_pools)],
    ["Waiting", "number", (row) => count(row.queued_requests)],
    ["Longest wait", "number optional", (row) => duration(row.oldest_wait_s)],
    ["Demand", "", demand],
  ];
  const busiestFirst = models.toSorted((a, b) => b.demand_ratio - a.demand_ratio);
  show("models", table(busiestFirst, columns, "No model is known yet."));
}

export function showWaiters({ waiters, queue, waiting_sessions: sessions, waiting_session_tokens: tokens }) {
  const classes = Object.entries(queue).filter(([, waiting]) => waiting.requests);
  const counts = classes.map(([name, waiting]) => `${count(waiting.requests)} ${name}`);
  if (sessions) counts.push(`${count(sessions)} of them sessions, with ${count(tokens)} tokens`);
  show("classes", counts.join(" · "));
  const columns = [
    ...WHO,
    ["Class", "optional", (row) => row.priority],
    ["Waited", "number", (row) => duration(row.waited_s)],
    ["For", "", (row) => badge("warn", WAITS[row.waits_for] ?? row.waits_for)],
  ];
  show("waiters", table(waiters, columns, "Nobody is waiting."));
}

export function showRefusals({ refusals, at }) {
  const columns = [
    ...WHO,
    ["Ago", "number", (row) => duration(Math.max(0, at - row.at))],
    ["Status", "number optional", (row) => String(row.status ?? "")],
    ["Code", "", (row) => badge("bad", row.code)],
  ];
  show("refusals", table(refusals, columns, "Nothing has been refused."));
}
