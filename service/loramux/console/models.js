// The models that the caller can name.

import { get, getEveryPage } from "./api.js";
import { el } from "./dom.js";
import { options } from "./widgets.js";

const GROUPS = { base: "Bases", adapter: "Adapters", version: "Versions", unable: "Cannot answer" };
const NAME = /^[A-Za-z0-9][^/]*$/; // anything else would reach another route

/** Gives `{id, kind, tasks, state, base, base_model}` for each base, adapter and version. */
export async function loadModels() {
  const [listed, adapters] = await Promise.all([
    get("v1/models"),
    getEveryPage("v1/adapters").catch((error) => {
      if (error.status === 403) return []; // only a key with the `manage` scope may list versions
      throw error;
    }),
  ]);
  const versions = adapters
    .flatMap((adapter) => adapter.versions)
    .map((each) => ({ ...each, id: `${each.name}@${each.version}`, kind: "version" }));
  return [...listed.data, ...versions];
}

export function serving(models, task) {
  return models.filter((model) => model.tasks.includes(task));
}

/** The model that `id` names, listed or not. If it cannot answer `task`, it has a `problem` that says why. */
export async function lookUp(models, id, task) {
  const unable = (problem) => ({ id, kind: "unable", problem });
  let model = models.find((each) => each.id === id);
  if (!model) {
    if (!NAME.test(id)) return unable({ message: `There is no model \`${id}\`.` });
    try {
      model = { ...(await get(modelPath(id))), kind: id.includes("@") ? "version" : "adapter" };
    } catch (error) {
      if (error.status === 404) return unable(error);
      throw error;
    }
  }
  if (model.tasks.includes(task)) return model;
  const cause = troubleOf(model) ? `is ${troubleOf(model)}` : `does not answer \`${task}\``;
  return unable({ message: `\`${id}\` ${cause}.` });
}

/** A model's or a version's state, unless it answers. */
export function troubleOf({ state = "ready" }) {
  return state === "ready" || state === "idle" ? null : state;
}

/** Why no model answers `task`, and what to do. */
export function noModel(models, task) {
  const loading = models.filter((model) => model.kind === "base" && model.state === "loading");
  const text = loading.length
    ? [`Still loading: ${loading.map((model) => model.id).join(", ")}. Reload this page in a moment.`]
    : [
        "None of your models answers ",
        el("code", {}, task),
        ". ",
        el("a", { href: "#/adapters" }, "Upload an adapter"),
        " for it, or serve a base that has it.",
      ];
  return el("p", { class: "card note" }, text);
}

/** With `none`, the first choice is no model, under that caption. */
export function modelSelect(models, chosen, none) {
  const groups = Object.entries(GROUPS).map(([kind, label]) => {
    const choices = models
      .filter((model) => model.kind === kind)
      .map((model) => [model.id, troubleOf(model) ? `${model.id} (${troubleOf(model)})` : model.id]);
    return choices.length > 0 && el("optgroup", { label }, options(choices));
  });
  const select = el("select", {}, none && options([["", none]]), groups);
  if (models.some((model) => model.id === chosen)) select.value = chosen;
  return select;
}

function modelPath(model) {
  return `v1/models/${encodeURIComponent(model).replace("%40", "@")}`;
}

export function taskPath(model, task) {
  return `${modelPath(model)}/${task}`;
}
