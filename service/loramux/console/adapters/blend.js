// Makes a new version as a weighted sum of others.

import { send } from "../api.js";
import { el, fill } from "../dom.js";
import { button, failure, field, form, nameInput, note, options, wideField } from "../widgets.js";
import { activationSelect, addVersion } from "./adding.js";

/** Gives the form, and `offer`, which sets the adapters to choose from. The form is hidden while none is LoRA. */
export function blendForm(destination) {
  const name = nameInput();
  const activate = activationSelect();
  const list = el("div", { class: "stack" });
  const outcome = el("div", { class: "stack", role: "status" });
  const rows = [];
  let versions = [];
  let sending = false;

  function addRow() {
    const source = el("select", { required: rows.length === 0 });
    const weight = el("input", { type: "number", step: "any", required: true, value: 0.5 });
    rows.push({ source, weight });
    fillChoices(source);
    const number = rows.length;
    list.append(el("div", { class: "row" }, wideField(`Source ${number}`, source), field(`Weight ${number}`, weight)));
    return source;
  }

  function fillChoices(select) {
    const chosen = select.value;
    const choices = versions.map(({ name, version, base }) => [`${name}@${version}`, `${name}@${version} on ${base}`]);
    fill(select, options([["", "None"], ...choices]));
    if (choices.some(([value]) => value === chosen)) select.value = chosen;
  }

  function offer(adapters) {
    versions = adapters.flatMap((adapter) => adapter.versions).filter(({ method }) => method === "LORA");
    element.hidden = versions.length === 0;
    for (const { source } of rows) fillChoices(source);
  }

  async function blend() {
    if (sending) return;
    const sources = {};
    for (const { source, weight } of rows.filter((row) => row.source.value)) {
      if (source.value in sources) return fill(outcome, failure({ message: `\`${source.value}\` is chosen twice.` }));
      sources[source.value] = weight.valueAsNumber;
    }
    const query = activate.value && `?activate=${activate.value}`;
    fill(outcome, note("The server is blending them…"));
    const post = async (headers) => {
      const path = `v1/adapters/${name.value}/blends${query}`;
      const response = await send(path, { method: "POST", body: { sources }, headers });
      return { status: response.status, body: await response.json() };
    };
    sending = true;
    await addVersion(name.value, "blended", post, outcome, destination);
    sending = false;
  }

  const element = form(
    { class: "card stack", "aria-label": "Blend" },
    blend,
    el("h2", {}, "Blend adapters"),
    note("A weighted sum of LoRA versions on one base. Weights may be negative, and need not sum to 1."),
    list,
    el("div", { class: "row" }, field("Name of the blend", name), wideField("Traffic the blend takes", activate)),
    el(
      "div",
      { class: "actions" },
      el("button", { class: "primary" }, "Blend"),
      button("Add a source", () => addRow().focus()),
    ),
    outcome,
  );
  addRow();
  addRow();
  return { element, offer };
}
