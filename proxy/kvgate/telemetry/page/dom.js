// Elements and numbers. Strings only ever become text nodes, so no tenant or model name is markup.

const SVG = "http://www.w3.org/2000/svg";

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") Object.assign(node.style, value);
    else node.setAttribute(name, value);
  }
  node.append(...children.flat().filter((child) => child != null && child !== false));
  return node;
}

export const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS(SVG, tag), attributes, children);

/** Replaces what has changed. A section in which text is selected stands still, and says so. */
export function show(id, ...children) {
  const node = document.getElementById(id);
  const selection = getSelection();
  const isPaused = node.matches("main *") && !selection.isCollapsed && selection.containsNode(node, true);
  node.classList.toggle("paused", isPaused);
  const next = fill(node.cloneNode(), {}, children);
  if (!isPaused && !next.isEqualNode(node)) node.replaceChildren(...next.childNodes);
}

export const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);

const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });

export const count = (number) => COMPACT.format(number).replace("K", "k");

export const plural = (number, one, many = `${one}s`) => `${count(number)} ${number === 1 ? one : many}`;

export const percent = (share) => `${Math.round(100 * share)}%`;

export const gibibytes = (bytes) => `${(bytes / 2 ** 30).toFixed(1)} GiB`;

const UNITS = [["d", 86400], ["h", 3600], ["min", 60], ["s", 1]];

/** From a minute on, in its two largest units: "1 min 44 s". */
export function duration(seconds) {
  if (seconds < 0.9995) return `${Math.round(1000 * seconds)} ms`;
  if (seconds < 10) return `${Number(seconds.toFixed(1))} s`;
  const whole = Math.round(seconds);
  const first = UNITS.findIndex(([, size]) => whole >= size);
  const [[large, largeS], [small, smallS] = []] = UNITS.slice(first);
  const rest = Math.floor((whole % largeS) / smallS);
  return `${Math.floor(whole / largeS)} ${large}${rest ? ` ${rest} ${small}` : ""}`;
}
