// Lists an adapter's versions, newest first, each with its figures and what can be done with it.

import { el, fill } from "../dom.js";
import { size, time } from "../format.js";
import { button, counted, note } from "../widgets.js";
import { requestFigures, scoreFigure, verdictBadge, verdictDetails } from "./figures.js";
import { notices, rule, stateBadge, weightedSum } from "./format.js";

/** Gives the element, and two functions that bring a version's figures up to date without moving the focus. */
export function versionList(adapter, { rollBack, ...actions }) {
  const newestFirst = adapter.versions.toSorted((left, right) => right.version - left.version);
  const [busiest] = newestFirst.toSorted((left, right) => shareOf(adapter, right) - shareOf(adapter, left));
  const items = new Map(newestFirst.map((each) => [each.version, versionItem(adapter, each, busiest, actions)]));
  const canRollBack = Object.keys(adapter.previous_traffic).length > 0;
  const element = el(
    "section",
    { class: "card stack" },
    el(
      "header",
      {},
      el("h2", {}, "Releases"),
      canRollBack && button(`Roll back to ${rule(adapter.previous_traffic)}`, rollBack, { class: "roll-back" }),
    ),
    el("ol", { class: "versions" }, [...items.values()].map((item) => item.element)),
  );
  return {
    element,
    showStats: (version) => items.get(version)?.showFigures(),
    showEvaluation: ({ version, evaluation }) => items.get(version)?.showEvaluation(evaluation),
  };
}

function versionItem(adapter, version, busiest, { me, stats, promote, download, remove }) {
  const name = `${adapter.name}@${version.version}`;
  const share = shareOf(adapter, version);
  const labels = version.labels.map((label) => el("li", {}, el("bdi", {}, label)));
  const badge = el("span");
  const figures = el("dl", { class: "figures" });
  const verdict = el("div", { class: "stack verdict" });
  let evaluation;

  function showFigures() {
    fill(figures, scoreFigure(evaluation), requestFigures(stats.get(version.version)));
  }

  function showEvaluation(latest) {
    if (JSON.stringify(latest) === JSON.stringify(evaluation)) return; // which leaves its examples open
    evaluation = latest;
    fill(badge, verdictBadge(evaluation)).hidden = !evaluation;
    fill(verdict, verdictDetails(evaluation));
    showFigures();
  }

  const action = (caption, act, attributes) =>
    button(caption, () => act(version), { "aria-label": `${caption} ${name}`, ...attributes });
  showEvaluation(version.evaluation);
  const element = el(
    "li",
    { class: "stack" },
    el(
      "header",
      {},
      el("h3", {}, name),
      el("span", { class: share ? "badge live" : "badge" }, share ? `${share}% of traffic` : "No traffic"),
      adapter.shadow?.version === version.version &&
        el("span", { class: "badge live" }, `Shadows ${adapter.shadow.percent}%`),
      adapter.guard?.version === version.version && el("span", { class: "badge live" }, "Guarded"),
      badge,
      stateBadge(version),
    ),
    note(
      `${version.method} on ${version.base} · ${size(version.size_bytes)} · `,
      time(version.created_at),
      el("br"),
      version.tasks.join(", "),
      Object.keys(version.sources).length > 0 && [el("br"), `A blend of ${weightedSum(version.sources)}`],
    ),
    figures,
    verdict,
    version.state === "missing" &&
      el("p", { class: "message failure" }, "The server has lost this version's files. Upload them again to mend it."),
    labels.length > 0 &&
      el("details", {}, el("summary", {}, counted(labels.length, "label")), el("ul", { class: "labels" }, labels)),
    notices(version.notices),
    el(
      "div",
      { class: "actions compact" },
      share < 100 && action("Promote", promote, { title: "Give it all the traffic" }),
      me.scopes.includes("infer") && tryLink(version, busiest),
      action("Download", download),
      !share && action("Delete", remove, { class: "danger" }),
    ),
  );
  return { element, showFigures, showEvaluation };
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
