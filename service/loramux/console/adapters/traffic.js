// Edits how an adapter's requests are shared among its versions, with the rule's shadow and guard.

import { el } from "../dom.js";
import { form } from "../widgets.js";
import { guardControls, shadowControls } from "./watching.js";

/** Sets one share, and keeps the sum at 100 by changing the others, in the order of `others`. */
function rebalanced(shares, version, share, others) {
  const next = { ...shares, [version]: share };
  let excess = Object.values(next).reduce((sum, each) => sum + each, 0) - 100;
  for (const other of others) {
    const taken = Math.min(next[other], excess);
    next[other] -= taken;
    excess -= taken;
  }
  return next;
}

/**
 * The versions that `edited` gains from and gives back to: those with the most traffic, then those that had it
 * under the rule before, then the newest of the older ones. One that has not passed its gate comes last.
 */
function partnersOf(edited, { versions, traffic, previous_traffic }) {
  const ranks = [
    ({ version }) => traffic[version] ?? 0,
    ({ version }) => previous_traffic[version] ?? 0,
    ({ evaluation }) => !evaluation || evaluation.state === "passed",
    ({ version }) => version < edited,
    ({ version }) => version,
  ];
  return versions
    .toSorted((left, right) => ranks.map((rank) => rank(right) - rank(left)).find(Boolean) ?? 0)
    .map(({ version }) => version)
    .filter((version) => version !== edited);
}

export function trafficForm(adapter, setTraffic) {
  const versions = adapter.versions.map(({ version }) => version).sort((left, right) => right - left);
  const saved = Object.fromEntries(versions.map((version) => [version, adapter.traffic[version] ?? 0]));
  let shares = saved;

  const rows = versions.map((version) => {
    const name = `${adapter.name}@${version}`;
    const oninput = ({ target }) => {
      if (!target.validity.valid) return;
      shares = rebalanced(shares, version, target.valueAsNumber, partnersOf(version, adapter));
    };
    const limits = { min: 0, max: 100, oninput };
    const slider = el("input", { type: "range", "aria-label": `Traffic of ${name}`, ...limits });
    const number = el("input", { type: "number", required: true, "aria-label": `Percent for ${name}`, ...limits });
    const element = el("div", { class: "share" }, el("span", {}, `Version ${version}`), slider, number, "%");
    return { version, controls: [slider, number], element };
  });
  const applyButton = el("button", { class: "primary" }, "Apply");

  const shadow = shadowControls(adapter, versions);
  const guard = guardControls(adapter, versions);
  const read = () => ({ weights: shares, shadow: shadow.read(shares), guard: guard.read(shares) });
  const savedRule = JSON.stringify(read());

  function refresh(edited) {
    for (const { version, controls } of rows) {
      for (const control of controls) if (control !== edited) control.value = shares[version];
    }
    applyButton.disabled = JSON.stringify(read()) === savedRule;
  }

  refresh();
  return form(
    { class: "card stack", "aria-label": "Traffic", oninput: ({ target }) => refresh(target) },
    () => setTraffic(read()),
    el("h2", {}, "Traffic"),
    rows.map((row) => row.element),
    shadow.element,
    guard.element,
    el("div", { class: "actions" }, applyButton),
  );
}
