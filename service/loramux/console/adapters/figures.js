// What is known of how good a version is: its score at the gate, and its figures from requests.

import { el } from "../dom.js";
import { duration, number, percent } from "../format.js";
import { counted, note, prose, table } from "../widgets.js";
import { score } from "./format.js";

const NONE = "–";

function figure(label, value, detail) {
  return el("div", {}, el("dt", {}, label), el("dd", {}, value), detail && el("dd", { class: "note" }, detail));
}

export function scoreFigure(evaluation) {
  if (evaluation?.score == null || evaluation.state === "running") return figure("Score", NONE);
  const { metric, live_score, live_version } = evaluation;
  const live = live_score !== null && `; @${live_version}\u00a0had\u00a0${score(live_score)}`;
  return figure("Score", score(evaluation.score), [metric.replaceAll("_", " "), live]);
}

/** `stats` is undefined until it has loaded. */
export function requestFigures(stats) {
  const { requests, errors, latency, shadow } = stats ?? {};
  const tail = latency && ["p95", "p99"].map((name) => `${name}\u00a0${duration(latency[name])}`).join(" ");
  const compared = shadow?.compared > 0 && `${number(shadow.agreed)} of ${number(shadow.compared)}`;
  const dropped = shadow?.dropped > 0 && `${number(shadow.dropped)}\u00a0dropped`;
  return [
    figure("Requests", stats ? number(requests) : NONE),
    figure("Errors", requests ? percent(errors / requests) : NONE, errors > 0 && counted(errors, "request")),
    figure("Median latency", latency ? duration(latency.p50) : NONE, tail),
    figure(
      "Agreement",
      compared ? percent(shadow.agreed / shadow.compared) : NONE,
      [compared, dropped].filter(Boolean).join(", ") || null,
    ),
  ];
}

export function verdictBadge(evaluation) {
  if (!evaluation) return null;
  const [kind, text] = {
    running: ["", "Being scored"],
    passed: ["live", "Passed the gate"],
    failed: ["trouble", "Failed the gate"],
  }[evaluation.state];
  return el("span", { class: `badge ${kind}` }, text);
}

/** Progress while it is scored, and afterwards why it failed and what it newly gets wrong. */
export function verdictDetails(evaluation) {
  if (!evaluation) return null;
  const { state, scored, total, reason, regression_count: count, regressions, live_version } = evaluation;
  if (state === "running") {
    const progress = el("progress", { "aria-label": "Scoring", max: total, value: scored });
    return [progress, note(`Scored ${number(scored)} of ${number(total)}.`)];
  }
  const headings = ["Input", "Expected", "This version", live_version && `@${live_version}`].filter(Boolean);
  const rows = regressions.map(({ inputs, expected, answer, live_answer }) =>
    [inputs, expected, answer, live_answer].slice(0, headings.length).map((text) => el("bdi", {}, text)),
  );
  return [
    reason && el("p", { class: state === "failed" ? "message failure" : "note" }, prose(reason)),
    rows.length > 0 &&
      el(
        "details",
        { class: "regressions" },
        el("summary", {}, `${counted(count, "example")} newly wrong`),
        table("Examples newly wrong", headings, rows),
        count > rows.length && note(`These are the first ${rows.length}.`),
      ),
  ];
}
