// Edits how an adapter's requests are shared among its versions.

import { el } from "../dom.js";
import { button, form } from "../widgets.js";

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

export function trafficForm(adapter, { apply, rollBack }) {
  const versions = adapter.versions.map(({ version }) => version).sort((left, right) => right - left);
  const saved = Object.fromEntries(versions.map((version) => [version, adapter.traffic[version] ?? 0]));
  // A canary gains from, and gives back to, the version that has the most traffic.
  const byTraffic = versions.toSorted((left, right) => saved[right] - saved[left]);
  let shares = saved;

  const rows = versions.map((version) => {
    const name = `${adapter.name}@${version}`;
    const oninput = ({ target }) => {
      if (!target.validity.valid) return;
      shares = rebalanced(shares, version, target.valueAsNumber, byTraffic.filter((other) => other !== version));
      refresh(target);
    };
    const limits = { min: 0, max: 100, oninput };
    const slider = el("input", { type: "range", "aria-label": `Traffic of ${name}`, ...limits });
    const number = el("input", { type: "number", required: true, "aria-label": `Percent for ${name}`, ...limits });
    const element = el("div", { class: "share" }, el("span", {}, `Version ${version}`), slider, number, "%");
    return { version, controls: [slider, number], element };
  });
  const applyButton = el("button", { class: "primary" }, "Apply");

  function refresh(edited) {
    for (const { version, controls } of rows) {
      for (const control of controls) if (control !== edited) control.value = shares[version];
    }
    applyButton.disabled = versions.every((version) => shares[version] === saved[version]);
  }

  refresh();
  return form(
    { class: "card stack", "aria-label": "Traffic" },
    () => apply(shares),
    el("h2", {}, "Traffic"),
    rows.map((row) => row.element),
    el(
      "div",
      { class: "actions" },
      applyButton,
      button("Roll back", rollBack),
      el("small", {}, "Rolling back restores the rule before this one."),
    ),
  );
}
