// The tables: what is asked of each model, who is waiting, and who was refused.

import { advice, enginesNeeded, neediestFirst, shortfall } from "./capacity.js";
import { count, duration, html, show, sum } from "./dom.js";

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

// A column is its title, its classes and its content. One that is empty in every row is left out.
const WHO = [
  ["Tenant", "name", (row) => row.tenant],
  ["Model", "name", (row) => row.model],
  ["Prompt", "number", (row) => (row.is_counted ? count(row.prompt_tokens) : "not counted")],
];

function table(all, columns, { ifEmpty, order, total }) {
  if (!all.length) return html("p", { class: "empty" }, ifEmpty);
  const rows = all.slice(0, ROWS);
  const shown = columns.filter(([, , read]) => rows.some(read));
  const head = shown.map(([title, classes]) => html("th", { class: classes }, title));
  const cell = (row, [title, classes, read]) => html("td", { class: classes, "data-title": title }, read(row) || "–");
  const body = rows.map((row) => html("tr", {}, shown.map((column) => cell(row, column))));
  return html(
    "table",
    {},
    (total ?? all.length) > rows.length &&
      html("caption", {}, `Only the ${rows.length} ${order}${total ? ` of ${count(total)}` : ""} are shown.`),
    html("thead", {}, html("tr", {}, head)),
    html("tbody", {}, body),
  );
}

export function showModels({ models }) {
  const columns = [
    ["Model", "name", (row) => row.model],
    ["Engines up", "number", (row) => count(row.engines)],
    ["Needed", "number", (row) => (row.engines ? enginesNeeded(row) : "–")],
    ["Waiting", "number", (row) => count(row.queued_requests)],
    ["Longest wait", "number", (row) => duration(row.oldest_wait_s)],
    ["Capacity", "", (row) => badge(shortfall(row) > 0 ? "bad" : "good", advice(row))],
  ];
  show("models", table(neediestFirst(models), columns, { ifEmpty: "No model is known yet.", order: "busiest" }));
}

export function showWaiters({ waiters, queue, waiting_sessions: sessions, waiting_session_tokens: tokens }) {
  const classes = Object.entries(queue).filter(([, waiting]) => waiting.requests);
  const counts = classes.map(([name, waiting]) => `${count(waiting.requests)} ${name}`);
  if (sessions) counts.push(`${count(sessions)} of them sessions, with ${count(tokens)} tokens`);
  show("classes", counts.join(" · "));
  const columns = [
    ...WHO,
    ["Request", "name id", (row) => row.request_id],
    ["Key", "id", (row) => row.key_id],
    ["Session", "id", (row) => row.session_id],
    ["Class", "", (row) => row.priority],
    ["Waited", "number", (row) => duration(row.waited_s)],
    ["For", "", (row) => badge("warn", WAITS[row.waits_for] ?? row.waits_for)],
  ];
  const total = Math.max(waiters.length, sum(classes, ([, waiting]) => waiting.requests));
  show("waiters", table(waiters, columns, { ifEmpty: "Nobody is waiting.", order: "oldest", total }));
}

export function showRefusals({ refusals, at }) {
  const columns = [
    ...WHO,
    ["Ago", "number", (row) => duration(Math.max(0, at - row.at))],
    ["Status", "number", (row) => String(row.status ?? "")],
    ["Code", "", (row) => badge("bad", row.code)],
  ];
  show("refusals", table(refusals, columns, { ifEmpty: "Nothing has been refused.", order: "latest" }));
}
