// The controls of a traffic rule's shadow and guard. Each gives `{element, read}`.
// `read` takes the shares on show, says what they would end, and gives its part of the rule, or null.

import { el, fill } from "../dom.js";
import { field, note, numberInput, numberOf, options, warning } from "../widgets.js";
import { rule } from "./format.js";

function versionSelect(none, versions, chosen) {
  const select = el("select", {}, options([["", none], ...versions.map((each) => [each, `Version ${each}`])]));
  select.value = chosen ?? "";
  return select;
}

/** Writes only a new text, so that a screen reader does not repeat it at each step of a slider. */
function warn(region, text) {
  if (region.textContent !== (text || "")) fill(region, text && warning(text));
}

export function shadowControls({ shadow }, versions) {
  const version = versionSelect("None", versions, shadow?.version);
  const percent = numberInput(shadow?.percent ?? 10, { min: 0, max: 100, required: true });
  const caution = el("div", { role: "status" });

  function read(shares) {
    const ends = shares[version.value] === 100;
    warn(caution, ends && `Version ${version.value} takes all the traffic, so there will be no shadow.`);
    percent.disabled = !version.value || ends;
    return percent.disabled ? null : { version: Number(version.value), percent: numberOf(percent) };
  }

  const element = el(
    "div",
    { class: "stack part" },
    el("div", { class: "row" }, field("Shadow", version), field("Percent of requests", percent)),
    note("A shadow also runs live requests, to see if it agrees. Callers never see its answers."),
    caution,
  );
  return { element, read };
}

export function guardControls({ guard }, versions) {
  const enabled = el("input", { type: "checkbox", checked: Boolean(guard) });
  const version = versionSelect("The newest that has traffic", versions, guard?.version);
  const { max_error_rate: rate, max_latency_ratio: ratio } = guard ?? { max_error_rate: 0.05, max_latency_ratio: 2 };
  const errors = numberInput(rate === null ? null : rounded(rate * 100), { min: 0, max: 100, placeholder: "None" });
  const latency = numberInput(ratio, { min: 1, placeholder: "None" });
  const caution = el("div", { role: "status" });
  const settings = el(
    "fieldset",
    { class: "stack" },
    field("Canary", version),
    el("div", { class: "row" }, field("Most errors (%)", errors), field("Most latency (× live)", latency)),
    guard && note(`If version ${guard.version} passes a bound, the traffic becomes ${rule(guard.restores)}.`),
  );

  function read(shares) {
    settings.hidden = settings.disabled = !enabled.checked;
    const canary = Number(version.value) || versions.find((each) => shares[each] > 0);
    latency.disabled = shares[canary] === 100;
    const bounds = {
      max_error_rate: errors.value === "" ? null : rounded(errors.valueAsNumber / 100),
      max_latency_ratio: latency.disabled ? null : numberOf(latency),
    };
    let text;
    const lacking = !shares[canary] ? "traffic" : Object.values(bounds).every((each) => each === null) && "bound";
    if (lacking) text = `The canary has no ${lacking}, so there will be no guard.`;
    else if (latency.disabled && latency.value) text = "The canary has all the traffic, so only errors are guarded.";
    warn(caution, enabled.checked && text);
    return enabled.checked && !lacking ? { version: canary, ...bounds } : null;
  }

  const toggle = field("Guard: roll back a failing canary", enabled);
  return { element: el("div", { class: "stack part" }, toggle, settings, caution), read };
}

/** 0.07 × 100 is 7.000000000000001. */
function rounded(value) {
  return Number(value.toPrecision(12));
}
