// The caller's adapters.

import { get, getBases, getEveryPage } from "../api.js";
import { el, fill } from "../dom.js";
import { counted, heading, note } from "../widgets.js";
import { blendForm } from "./blend.js";
import { adapterDetail } from "./detail.js";
import { rule, stateBadge } from "./format.js";
import { uploadForm } from "./upload.js";

const ROWS_SHOWN = 100;
const FILTER_FROM = 10;

export async function adaptersView({ item }) {
  const [bases, server] = await Promise.all([getBases(), get("console/server.json")]);
  if (item) return adapterDetail(item, { bases, server });

  const filter = el("input", { type: "search", "aria-label": "Find an adapter", placeholder: "Find", oninput: draw });
  const list = el("div", { class: "stack" });
  const blend = blendForm({ onBlended: reload });
  let adapters;

  async function reload() {
    adapters = await getEveryPage("v1/adapters");
    filter.hidden = adapters.length < FILTER_FROM;
    blend.offer(adapters);
    draw();
  }

  function draw() {
    const matching = adapters.filter(({ name }) => name.toLowerCase().includes(filter.value.trim().toLowerCase()));
    fill(
      list,
      matching.length > 0
        ? el("ul", { class: "adapters" }, matching.slice(0, ROWS_SHOWN).map(row))
        : note(adapters.length ? "No adapter has that in its name." : "You have no adapters yet."),
      matching.length > ROWS_SHOWN && note(`And ${counted(matching.length - ROWS_SHOWN, "other")}. Find one by name.`),
    );
  }

  await reload();
  return el(
    "div",
    { class: "stack" },
    heading("Adapters", "Each upload is a version. Open an adapter to move its traffic or roll it back."),
    el(
      "div",
      { class: "columns" },
      el("section", { class: "card stack" }, el("header", {}, el("h2", {}, "Your adapters"), filter), list),
      el("div", { class: "stack" }, uploadForm({ bases, server, onUploaded: reload }), blend.element),
    ),
  );
}

function row({ name, versions, traffic }) {
  const bases = [...new Set(versions.map((version) => version.base))].join(", ");
  return el(
    "li",
    {},
    el("a", { href: `#/adapters/${name}` }, name),
    versions.map(stateBadge),
    el("span", { class: "badge" }, rule(traffic)),
    el("small", {}, `${counted(versions.length, "version")} on ${bases}`),
  );
}
