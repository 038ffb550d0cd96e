// Shows where each word of a text looks, by layer and head.

import { send } from "../api.js";
import { el, fill } from "../dom.js";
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
    able.length > 0 ? explorer(able, signal) : noModel(models, TASK),
  );
}

function explorer(models, leaving) {
  const model = modelSelect(models);
  const text = el("input", { type: "text", required: true, dir: "auto", value: FIRST_TEXT });
  const layer = el("input", { type: "number", min: 0, placeholder: "last" });
  const head = el("input", { type: "number", min: 0, placeholder: "mean" });
  const words = sentence();
  const result = el("div");
  let asking = new AbortController();
  let checkpoint;
  leaving.addEventListener("abort", () => asking.abort());

  /** A layer and a head carry over to another model on the same checkpoint, and mean nothing on any other. */
  function followModel() {
    const { base_model } = models.find(({ id }) => id === model.value);
    if (base_model === checkpoint) return;
    checkpoint = base_model;
    layer.value = FIRST_HEADS.get(checkpoint)?.layer ?? "";
    head.value = FIRST_HEADS.get(checkpoint)?.head ?? "";
  }

  async function ask() {
    asking.abort();
    const { signal } = (asking = new AbortController());
    const given = ({ value }) => (value === "" ? undefined : Number(value));
    const body = { inputs: text.value, parameters: { layer: given(layer), head: given(head) } };
    result.ariaBusy = "true";
    try {
      const response = await send(taskPath(model.value, TASK), { method: "POST", body, signal });
      words.show(await response.json(), body.inputs);
      if (!words.element.isConnected) fill(result, words.element);
    } catch (error) {
      if (signal.aborted) return;
      fill(result, failure(error));
    }
    result.ariaBusy = null;
  }

  const controls = form(
    { class: "card stack" },
    ask,
    field("Text", text),
    el(
      "div",
      { class: "row options", oninput: () => controls.requestSubmit() },
      wideField("Model", model),
      field("Layer", layer),
      field("Head", head),
      el("div", { class: "actions" }, el("button", { class: "primary" }, "Show")),
    ),
  );
  model.addEventListener("input", followModel);
  followModel();
  ask();
  return [controls, result];
}
