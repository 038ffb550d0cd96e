// One tenant: what it stores, its limits and its keys.

import { leaveFor } from "../announcements.js";
import { get, send } from "../api.js";
import { el, fill } from "../dom.js";
import { size } from "../format.js";
import { button, counted, done, failure, field, heading, note, numberInput, numberOf } from "../widgets.js";
import { changeForm } from "./change-form.js";
import { keyCards } from "./keys.js";

// `unit` is how many of the server's units one of the field's is.
const LIMITS = [
  { name: "weight", label: "Weight", hint: "Its share when tenants compete." },
  { name: "requests_per_second", label: "Requests a second" },
  { name: "tokens_per_minute", label: "Tokens a minute", hint: "Prompts and answers together.", step: 1 },
  { name: "max_concurrent_requests", label: "Requests at once", step: 1 },
  { name: "max_adapters", label: "Most adapters", step: 1 },
  { name: "max_storage_bytes", label: "Most storage (MB)", unit: 1e6 },
];

export function holdings({ adapter_count, storage_bytes, bases, limits }) {
  const adapters = counted(adapter_count, "adapter") + (bases.length > 0 ? ` on ${bases.join(", ")}` : "");
  const limit = limits.max_storage_bytes === null ? "" : ` of ${size(limits.max_storage_bytes)}`;
  return `${adapters} · ${size(storage_bytes)}${limit}`;
}

export async function tenantDetail(name, signal) {
  const path = `v1/tenants/${encodeURIComponent(name)}`;
  const summary = el("span");
  const outcome = el("div");
  let tenant;

  async function reload() {
    tenant = await get(path);
    summary.textContent = holdings(tenant);
  }

  const [, keys] = await Promise.all([reload(), keyCards(path, signal)]);
  const inputs = LIMITS.map(({ name, step, unit = 1 }) => {
    const value = tenant.limits[name];
    return numberInput(value === null ? null : value / unit, { min: 0, placeholder: "Default", ...(step && { step }) });
  });

  /** Sends only the fields that were edited, so that it undoes nobody's change to another. */
  async function saveLimits() {
    const limits = {};
    const sent = inputs.map((input) => input.value);
    LIMITS.forEach(({ name, unit }, index) => {
      if (sent[index] === inputs[index].defaultValue) return;
      const value = numberOf(inputs[index]);
      limits[name] = unit && value !== null ? Math.round(value * unit) : value;
    });
    await send(path, { method: "PATCH", body: { limits } });
    inputs.forEach((input, index) => (input.defaultValue = sent[index]));
    return done("The limits are saved.");
  }

  async function remove() {
    const typed = prompt(`This erases ${name} with its keys, adapters and history. Type its name to go on.`);
    if (typed === null) return;
    try {
      if (typed.trim() !== name) throw new Error(`That is not \`${name}\`, so nothing was deleted.`);
      await send(path, { method: "DELETE" });
      leaveFor("#/tenants", done(`Deleted ${name}.`));
    } catch (error) {
      fill(outcome, failure(error));
    }
  }

  const limitsForm = changeForm(
    { title: "Limits", caption: "Save the limits", make: saveLimits, reload, signal },
    note("An empty one is the server's default."),
    el("div", { class: "row" }, LIMITS.map(({ label, hint }, index) => field(label, inputs[index], hint))),
  );
  return el(
    "div",
    { class: "stack medium" },
    el("a", { href: "#/tenants", class: "back" }, "← All tenants"),
    heading(name, summary),
    limitsForm,
    keys,
    el(
      "div",
      { class: "actions" },
      el("a", { class: "button", href: `#/usage?tenant=${name}&group=adapter` }, "Its usage"),
      button("Delete this tenant", remove, { class: "danger" }),
    ),
    outcome,
  );
}
