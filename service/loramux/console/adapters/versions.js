// Lists an adapter's versions, newest first.

import { el } from "../dom.js";
import { button, counted } from "../widgets.js";
import { notices, size, stateBadge, time, weightedSum } from "./format.js";

export function versionList(adapter, { download, remove }) {
  const newestFirst = adapter.versions.toSorted((left, right) => right.version - left.version);
  const [busiest] = newestFirst.toSorted((left, right) => shareOf(adapter, right) - shareOf(adapter, left));
  const items = newestFirst.map((version) => {
    const name = `${adapter.name}@${version.version}`;
    const share = shareOf(adapter, version);
    const labels = version.labels.map((label) => el("li", {}, el("bdi", {}, label)));
    return el(
      "li",
      { class: "stack" },
      el(
        "header",
        {},
        el("h3", {}, name),
        el("span", { class: share ? "badge live" : "badge" }, share ? `${share}% of traffic` : "No traffic"),
        stateBadge(version),
        el(
          "div",
          { class: "actions" },
          tryLink(version, busiest),
          button("Download", () => download(version), { "aria-label": `Download ${name}` }),
          !share && button("Delete", () => remove(version), { class: "danger", "aria-label": `Delete ${name}` }),
        ),
      ),
      el(
        "p",
        { class: "note" },
        `${version.method} on ${version.base} · ${size(version.size_bytes)} · `,
        time(version.created_at),
        el("br"),
        version.tasks.join(", "),
        Object.keys(version.sources).length > 0 && [el("br"), `A blend of ${weightedSum(version.sources)}`],
      ),
      version.state === "missing" &&
        el("p", { class: "message failure" }, "The server has lost this version's files. Upload them again to mend it."),
      labels.length > 0 &&
        el("details", {}, el("summary", {}, counted(labels.length, "label")), el("ul", { class: "labels" }, labels)),
      notices(version.notices),
    );
  });
  return el("section", { class: "card stack" }, el("h2", {}, "Versions"), el("ol", { class: "versions" }, items));
}

function shareOf(adapter, version) {
  return adapter.traffic[version.version] ?? 0;
}

/** Opens a version beside the one that has the most traffic, where they share a task. */
function tryLink(version, busiest) {
  const id = (each) => `${each.name}@${each.version}`;
  const task = version.tasks.find((each) => each !== "attention"); // what it was trained for comes first
  const comparing = version !== busiest && busiest.tasks.includes(task);
  const models = comparing ? `model=${id(busiest)}&versus=${id(version)}` : `model=${id(version)}`;
  const caption = comparing ? `Compare with @${busiest.version}` : "Try";
  return el("a", { class: "button", href: `#/try/${task}?${models}` }, caption);
}
