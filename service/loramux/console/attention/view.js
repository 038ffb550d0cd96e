// Shows where each word of a text looks, by layer and head.

import { send } from "../api.js";
import { el, fill } from "../dom.js";
import { draftOf, saveDraft } from "../drafts.js";
import { loadModels, modelSelect, noModel, serving, taskPath } from "../models.js";
import { failure, field, form, heading, wideField } from "../widgets.js";
import { sentence } from "./sentence.js";

const TASK = "attention";
const FIRST_TEXT = "The cat drank the milk because it was hungry.";
// The mean of BERT's last layer looks mostly at punctuation. This head ties a pronoun to its noun.
const FIRST_HEADS = new Map([["google-bert/bert-base-uncased", { layer: 8, head: 10 }]]);

export async function attentionView({ signal }) {
  const models = await loadModels();
  const able = serving(models, TASK);
  return el(
    "div",
    { class: "stack medium" },
    heading("Attention", "See where each word looks, by layer and head."),
    able.length > 0 ? explorer(able, models, signal) : noModel(models, TASK),
  );
}

function explorer(able, models, leaving) {
  const draft = draftOf(TASK);
  const model = modelSelect(able, draft.model);
  const text = el("input", { type: "text", required: true, dir: "auto", value: draft.text ?? FIRST_TEXT });
  const layer = el("input", { type: "number", min: 0, placeholder: "last" });
  const head = el("input", { type: "number", min: 0, placeholder: "mean" });
  const words = sentence();
  const status = el("p", { class: "status", role: "status" });
  const result = el("div", { class: "weights" });
  let asking = new AbortController();
  let checkpoint;
  leaving.addEventListener("abort", () => asking.abort());

  /** A layer and a head carry over to another model on the same checkpoint, and mean nothing on any other. */
  function followModel() {
    const { base, base_model } = able.find(({ id }) => id === model.value);
    const { layers, heads } = models.find(({ id }) => id === base) ?? {};
    layer.max = layers ? layers - 1 : "";
    head.max = heads ? heads - 1 : "";
    if (base_model === checkpoint) return;
    checkpoint = base_model;
    layer.value = FIRST_HEADS.get(checkpoint)?.layer ?? "";
    head.value = FIRST_HEADS.get(checkpoint)?.head ?? "";
  }

  function checkFields() {
    if (!text.validity.valid) throw new Error("Type a text.");
    for (const [name, { validity, max, value }] of Object.entries({ layer, head })) {
      const allowed = max ? `between 0 and ${max}` : "0 or more";
      if (validity.badInput || validity.stepMismatch) throw new Error(`The ${name} must be a whole number.`);
      if (!validity.valid) throw new Error(`The ${name} must be ${allowed}, not ${value}.`);
    }
  }

  async function ask() {
    asking.abort();
    const { signal } = (asking = new AbortController());
    const given = ({ value }) => (value === "" ? undefined : Number(value));
    const body = { inputs: text.value, parameters: { layer: given(layer), head: given(head) } };
    const name = model.value;
    const place = [
      layer.value ? `layer ${layer.value}` : "last layer",
      head.value ? `head ${head.value}` : "mean of the heads",
    ];
    status.textContent = `Loading ${name}…`;
    result.ariaBusy = "true";
    try {
      checkFields();
      const response = await send(taskPath(name, TASK), { method: "POST", body, signal });
      words.show(await response.json(), body.inputs);
      if (!words.element.isConnected) fill(result, words.element);
      status.textContent = [response.headers.get("X-Loramux-Model") ?? name, ...place].join(" · ");
    } catch (error) {
      if (signal.aborted) return;
      status.textContent = "";
      fill(result, failure(error));
    }
    result.ariaBusy = null;
  }

  function save() {
    if (leaving.aborted) return;
    saveDraft(TASK, { model: model.value, text: text.value, layer: layer.value, head: head.value });
  }

  const controls = form(
    { class: "card stack", novalidate: true, oninput: save },
    ask,
    field("Text", text),
    el(
      "div",
      { class: "row options", oninput: ask },
      wideField("Model", model),
      field("Layer", layer),
      field("Head", head),
      el("div", { class: "actions" }, el("button", { class: "primary" }, "Show")),
    ),
  );
  model.addEventListener("input", followModel);
  followModel();
  if (draft.model === model.value) [layer.value, head.value] = [draft.layer, draft.head];
  ask();
  return [controls, status, result];
}
