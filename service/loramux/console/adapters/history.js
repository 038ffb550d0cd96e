// Lists an adapter's latest changes.

import { el } from "../dom.js";
import { note } from "../widgets.js";
import { rule, time, weightedSum } from "./format.js";

const ACTIONS = {
  upload: ({ version }) => `Uploaded version ${version}`,
  blend: ({ version, sources }) => `Blended version ${version} from ${weightedSum(sources)}`,
  set_traffic: () => "Set the traffic",
  rollback: () => "Rolled back",
  delete_version: ({ version }) => `Deleted version ${version}`,
  delete_adapter: () => "Deleted the adapter",
};

export function historyList({ items, next_page_token }) {
  const rows = items.map(({ at, actor, action, detail }) =>
    el(
      "li",
      {},
      el("span", {}, ACTIONS[action]?.(detail) ?? action, " ", el("span", { class: "badge" }, rule(detail.traffic))),
      el("small", {}, time(at), ` · ${actor}`),
    ),
  );
  return el(
    "section",
    { class: "card stack" },
    el("h2", {}, "History"),
    el("ol", { class: "history" }, rows),
    next_page_token && note(`These are the latest ${items.length}. The API has the rest.`),
  );
}
