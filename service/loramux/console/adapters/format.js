// How sizes, times, traffic rules, blends, states and notices are shown.

import { el } from "../dom.js";
import { troubleOf } from "../models.js";
import { prose } from "../widgets.js";

export function size(bytes) {
  const units = ["bytes", "kB", "MB", "GB"];
  const power = Math.min(Math.floor(Math.log10(Math.max(bytes, 1)) / 3), units.length - 1);
  return `${(bytes / 1000 ** power).toFixed(power ? 1 : 0)} ${units[power]}`;
}

export function time(iso) {
  const shown = new Date(iso).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });
  return el("time", { datetime: iso }, shown);
}

export function rule(traffic) {
  const shares = Object.entries(traffic).map(([version, share]) => `@${version}\u00a0${share}%`);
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
