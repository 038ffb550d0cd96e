// The caller's adapters.

import { get, getBases, getEveryPage } from "../api.js";
import { el } from "../dom.js";
import { counted, heading, searchableList } from "../widgets.js";
import { blendForm } from "./blend.js";
import { adapterDetail } from "./detail.js";
import { rule, stateBadge } from "./format.js";
import { uploadForm } from "./upload.js";

export async function adaptersView({ item, me, signal }) {
  const [bases, server] = await Promise.all([getBases(), get("console/server.json")]);
  if (item) return adapterDetail(item, { bases, server, me, signal });

  const revisionOf = (name) => adapters.find((adapter) => adapter.name === name)?.revision ?? 0;
  const destination = { revisionOf, reload, signal };
  const list = searchableList({ title: "Your adapters", noun: "adapter", none: "You have no adapters yet.", row });
  const blend = blendForm(destination);
  let adapters;

  async function reload() {
    adapters = await getEveryPage("v1/adapters");
    blend.offer(adapters);
    list.show(adapters);
  }

  await reload();
  return el(
    "div",
    { class: "stack" },
    heading("Adapters", "Each upload is a version. Open an adapter to move its traffic or roll it back."),
    el(
      "div",
      { class: "columns" },
      list.element,
      el("div", { class: "stack" }, uploadForm({ bases, server, destination }).element, blend.element),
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
