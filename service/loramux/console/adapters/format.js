// How scores, traffic rules, blends, states and notices are shown.

import { el } from "../dom.js";
import { troubleOf } from "../models.js";
import { prose } from "../widgets.js";

export const STALE = {
  message: "Someone else changed this adapter, so your change was not made. Check it and try again.",
};

export function score(value) {
  return value.toFixed(3);
}

export function rule(traffic) {
  const shares = Object.entries(traffic)
    .filter(([, share]) => share > 0)
    .map(([version, share]) => `@${version}\u00a0${share}%`);
  return shares.join(", ") || "no traffic";
}

export function weightedSum(sources) {
  return Object.entries(sources)
    .map(([model, weight]) => `${model}\u00a0×\u00a0${weight}`)
    .join(" + ");
}

export function stateBadge(version) {
  const trouble = troubleOf(version);
  return trouble && el("span", { class: "badge trouble" }, `@${version.version}\u00a0is ${trouble}`);
}

export function notices(texts) {
  const items = texts.map((text) => el("li", {}, prose(text)));
  return items.length > 0 && el("ul", { class: "message notices", "aria-label": "Notices" }, items);
}
