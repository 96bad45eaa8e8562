// How many engines each model needs, in figures and in words.

import { plural } from "./dom.js";

/** Rounded up, so that a need above one engine never reads as 1.0. */
export const enginesNeeded = (model) => (Math.ceil(10 * model.engines_needed) / 10).toFixed(1);

/** With no engine up the need is unknown, and worse than any that is known. */
export const shortfall = (model) => (model.engines ? model.engines_needed - model.engines : Infinity);

export const neediestFirst = (models) => models.toSorted((a, b) => shortfall(b) - shortfall(a) || 0);

export function advice(model) {
  if (!model.engines) return "no engine up";
  return shortfall(model) > 0 ? `needs ${plural(Math.ceil(shortfall(model)), "more engine")}` : "enough engines";
}
