// How numbers, sizes and times are shown.

import { el } from "./dom.js";

export function number(value, maximumFractionDigits = 2) {
  return value.toLocaleString("en", { maximumFractionDigits });
}

/** `share` is from 0 to 1. */
export function percent(share) {
  return share.toLocaleString("en", { style: "percent", maximumSignificantDigits: 3 });
}

export function duration(seconds) {
  return seconds < 1 ? `${number(seconds * 1000, seconds < 0.01 ? 1 : 0)}\u00a0ms` : `${number(seconds)}\u00a0s`;
}

export function size(bytes) {
  const units = ["bytes", "kB", "MB", "GB"];
  const power = Math.min(Math.floor(Math.log10(Math.max(bytes, 1)) / 3), units.length - 1);
  return `${(bytes / 1000 ** power).toFixed(power ? 1 : 0)} ${units[power]}`;
}

export function time(iso) {
  const shown = new Date(iso).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });
  return el("time", { datetime: iso }, shown);
}
