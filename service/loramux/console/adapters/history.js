// Lists an adapter's latest changes.

import { el } from "../dom.js";
import { number, percent, time } from "../format.js";
import { counted, note, prose } from "../widgets.js";
import { rule, score, weightedSum } from "./format.js";

const ACTIONS = {
  upload: ({ version }) => `Uploaded version ${version}`,
  blend: ({ version, sources }) => `Blended version ${version} from ${weightedSum(sources)}`,
  set_traffic: ({ forced, shadow, guard }) =>
    [`${forced ? "Forced" : "Set"} the traffic`, shadow && shadowText(shadow), guard && guardText(guard)]
      .filter(Boolean)
      .join(", "),
  rollback: ({ measured, version }) => (measured ? `The guard rolled back version ${version}` : "Rolled back"),
  delete_version: ({ version }) => `Deleted version ${version}`,
  delete_adapter: () => "Deleted the adapter",
  set_gate: ({ example_count }) => `Set a gate of ${counted(example_count, "example")}`,
  delete_gate: () => "Removed the gate",
  gate_passed: (detail) => verdictText("passed", detail),
  gate_failed: (detail) => verdictText("failed", detail),
};

function shadowText({ version, percent }) {
  return `with @${version} as a shadow on ${percent}%`;
}

function guardText({ version, max_error_rate: rate, max_latency_ratio: ratio }) {
  const bounds = [rate != null && `${percent(rate)} errors`, ratio != null && `${number(ratio)}× latency`];
  return `with a guard on @${version} at ${bounds.filter(Boolean).join(" or ")}`;
}

function verdictText(verdict, { version, metric, score: own, live_score: live }) {
  const scored = own == null ? "" : `: ${metric.replaceAll("_", " ")} ${score(own)}`;
  return `Version ${version} ${verdict} the gate${scored}${live == null ? "" : `, against ${score(live)} live`}`;
}

export function describeChange({ action, detail }) {
  return ACTIONS[action]?.(detail) ?? action;
}

export function historyList({ items, next_page_token }) {
  const rows = items.map((change) => {
    const { at, actor, actor_name, detail } = change;
    return el(
      "li",
      {},
      el("span", {}, describeChange(change), " ", el("span", { class: "badge" }, rule(detail.traffic))),
      detail.reason && el("small", {}, prose(detail.reason)),
      el("small", {}, time(at), " · ", el("bdi", { title: actor_name && actor }, actor_name || actor)),
    );
  });
  return el(
    "section",
    { class: "card stack" },
    el("h2", {}, "History"),
    el("ol", { class: "history" }, rows),
    next_page_token && note(`These are the latest ${items.length}. The API has the rest.`),
  );
}
