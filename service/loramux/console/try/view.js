// Try a task on one model, or on two side by side.

import { get } from "../api.js";
import { el, fill } from "../dom.js";
import { loadModels, modelSelect, noModel, serving, taskPath } from "../models.js";
import { button, field, form, heading } from "../widgets.js";
import { codePanel } from "./code-panel.js";
import { taskField } from "./fields.js";
import { answerPane } from "./pane.js";
import { TASKS } from "./tasks.js";

// Each task's controls are made once, so that what was typed is still there after a visit elsewhere.
const drafts = new Map();

export async function tryView({ item, query, signal }) {
  const [models, server] = await Promise.all([loadModels(), get("console/server.json")]);
  const modelsFor = (task) => serving(models, task.needs ?? task.id);
  const served = TASKS.filter((task) => modelsFor(task).length > 0);
  const unserved = TASKS.filter((task) => !served.includes(task));
  const task = TASKS.find(({ id }) => id === item) ?? served[0] ?? TASKS[0];
  const link = (each) => el("a", { href: `#/try/${each.id}`, "aria-current": each === task && "page" }, each.title);
  return el(
    "div",
    { class: "split" },
    el(
      "nav",
      { class: "side", "aria-label": "Tasks" },
      served.map(link),
      unserved.length > 0 && el("div", { class: "quiet" }, el("small", {}, "No model for these"), unserved.map(link)),
    ),
    el(
      "div",
      { class: "stack" },
      heading(task.title, task.summary),
      served.includes(task)
        ? workbench(task, modelsFor(task), server, query, signal)
        : noModel(models, task.needs ?? task.id),
    ),
  );
}

function workbench(task, models, server, query, leaving) {
  if (!drafts.has(task)) drafts.set(task, { inputs: task.inputs.map(taskField), options: task.options.map(taskField) });
  const draft = drafts.get(task);
  const first = modelSelect(models, query.get("model") ?? draft.model);
  const second = modelSelect(models, query.has("model") ? query.get("versus") : draft.versus, "Nothing");
  const answers = el("div", { class: "answers" });
  const runButton = el("button", { class: "primary" }, "Run");
  const stopButton = button("Stop", () => running.abort(), { hidden: true });
  let running = new AbortController();
  leaving.addEventListener("abort", () => running.abort());

  const values = () => Object.fromEntries([...draft.inputs, ...draft.options].map(({ name, read }) => [name, read()]));
  const request = (model) => ({
    model,
    path: task.path ?? taskPath(model, task.id),
    body: task.rest(values(), model),
    rpc: task.rpc,
    message: { model, ...task.grpc(values()) },
    stream: task.stream,
  });
  const code = codePanel(() => request(first.value), server);

  async function run() {
    running.abort();
    const mine = (running = new AbortController());
    const chosen = [first.value, second.value].filter(Boolean);
    const panes = chosen.map((model) => answerPane(task, request(model), values(), mine.signal));
    fill(answers, panes.map((pane) => pane.element));
    stopButton.hidden = false;
    await Promise.all(panes.map((pane) => pane.done));
    if (running !== mine) return;
    if (document.activeElement === stopButton) runButton.focus();
    stopButton.hidden = true;
  }

  function edited() {
    Object.assign(draft, { model: first.value, versus: second.value });
    code.refresh();
  }

  return [
    form(
      { class: "card stack", oninput: edited },
      run,
      el("div", { class: "row" }, field("Model", first), field("Compare with", second)),
      draft.inputs.map((input) => input.element),
      el(
        "div",
        { class: "row options" },
        draft.options.map((option) => option.element),
        el("div", { class: "actions" }, stopButton, runButton),
      ),
    ),
    answers,
    code.element,
  ];
}
