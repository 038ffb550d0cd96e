// The models that the caller can name.

import { get, getEveryPage } from "./api.js";
import { el } from "./dom.js";
import { options } from "./widgets.js";

const GROUPS = { base: "Bases", adapter: "Adapters", version: "Versions" };

/** Gives `{id, kind, tasks, base_model}` for each base, adapter and version. */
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
    const ids = models.filter((model) => model.kind === kind).map((model) => model.id);
    return ids.length > 0 && el("optgroup", { label }, options(ids));
  });
  const select = el("select", {}, none && options([["", none]]), groups);
  if (models.some((model) => model.id === chosen)) select.value = chosen;
  return select;
}

export function taskPath(model, task) {
  return `v1/models/${model}/${task}`;
}
