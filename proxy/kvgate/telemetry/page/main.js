// Polls /status, and hands it to each part of the page.

import { showBackends } from "./backends.js";
import { duration, show } from "./dom.js";
import { showModels, showRefusals, showWaiters } from "./requests.js";
import { showTimelines } from "./timelines.js";
import { showBanner, showVerdict } from "./verdict.js";

const POLL_MS = 1000;
const TIMEOUT_MS = 5000;

let answeredAtMs = null;

function showStatus(status) {
  answeredAtMs = Date.now();
  showVerdict(status);
  show("about", `${status.kvgate} · ${status.policy} policy · up ${duration(Math.max(1, status.uptime_s))}`);
  showBackends(status.backends);
  showModels(status);
  showTimelines(status);
  showWaiters(status);
  showRefusals(status);
}

function showSilence() {
  const age = answeredAtMs ? ` These figures are ${duration((Date.now() - answeredAtMs) / 1000)} old.` : "";
  showBanner("Unreachable", "bad", `The gate does not answer.${age}`);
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
  else showSilence();
}

poll();
