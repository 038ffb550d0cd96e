// Try a task on one model, or on two side by side.

import { get } from "../api.js";
import { el, fill } from "../dom.js";
import { draftOf, saveDraft } from "../drafts.js";
import { loadModels, lookUp, modelSelect, noModel, serving, taskPath } from "../models.js";
import { button, failure, field, form, heading } from "../widgets.js";
import { codePanel } from "./code-panel.js";
import { taskField } from "./fields.js";
import { answerPane } from "./pane.js";
import { TASKS } from "./tasks.js";

export async function tryView({ item, query, signal }) {
  const [models, server] = await Promise.all([loadModels(), get("console/server.json")]);
  const modelsFor = (task) => serving(models, task.needs ?? task.id).filter(task.fits ?? Boolean);
  const served = TASKS.filter((task) => modelsFor(task).length > 0);
  const unserved = TASKS.filter((task) => !served.includes(task));
  const named = TASKS.find(({ id }) => id === item);
  const fitting = served.find((each) => modelsFor(each).some(({ id }) => id === query.get("model")));
  const task = named ?? fitting ?? served[0] ?? TASKS[0];

  // A model that was asked for stays chosen even if it cannot answer, so that no other answers for it.
  const linked = query.has("model") || query.has("versus");
  const { model, versus } = linked ? Object.fromEntries(query) : draftOf(task.id);
  const ids = [...new Set([model, versus].filter(Boolean))];
  const asked = await Promise.all(ids.map((id) => lookUp(models, id, task.needs ?? task.id)));
  const choices = [...new Set([...modelsFor(task), ...asked])];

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
      item && !named && failure({ message: `There is no task \`${item}\`.` }),
      choices.length > 0
        ? workbench(task, choices, { model, versus }, server, signal)
        : noModel(models, task.fits ? task.id : (task.needs ?? task.id)),
    ),
  );
}

function workbench(task, models, { model, versus }, server, leaving) {
  const restored = (description) => taskField(description, draftOf(task.id).fields?.[description.name]);
  const inputs = task.inputs.map(restored);
  const options = task.options.map(restored);
  const first = modelSelect(models, model);
  const second = modelSelect(models, versus, "Nothing");
  const code = codePanel(server);
  const answers = el("div", { class: "answers" });
  const runButton = el("button", { class: "primary" }, "Run");
  const stopButton = button("Stop", () => running.abort(), { hidden: true });
  let answered; // the first pane's request, and the form as it was then
  let running = new AbortController();
  leaving.addEventListener("abort", () => running.abort());

  const byName = (read) => Object.fromEntries([...inputs, ...options].map((each) => [each.name, read(each)]));
  const values = () => byName(({ read }) => read());
  const draft = () => ({ model: first.value, versus: second.value, fields: byName(({ typed }) => typed()) });
  const chosen = () => [first.value, second.value].filter(Boolean);
  const request = (model, given) => ({
    model,
    path: task.path ?? taskPath(model, task.id),
    body: task.rest(given, model),
    rpc: task.rpc,
    message: { model, ...task.grpc(given) },
    stream: task.stream,
  });

  async function run() {
    running.abort();
    const mine = (running = new AbortController());
    const given = withSeed(values());
    answered = { request: request(first.value, given), draft: JSON.stringify(draft()) };
    refresh();
    const panes = chosen().map((model) => answerPane(task, request(model, given), given, mine.signal));
    fill(answers, panes.map((pane) => pane.element));
    stopButton.hidden = false;
    await Promise.all(panes.map((pane) => pane.done));
    if (running !== mine) return;
    if (document.activeElement === stopButton) runButton.focus();
    stopButton.hidden = true;
  }

  function refresh() {
    if (answered) return code.show(answered.request, answered.draft !== JSON.stringify(draft()));
    code.show(request(first.value, values()), false);
    fill(answers, models.map(({ id, problem }) => problem && chosen().includes(id) && failure(problem)));
  }

  function edited() {
    if (leaving.aborted) return;
    saveDraft(task.id, draft());
    refresh();
  }

  /** The address wins over the draft, so it has to follow the choice. */
  function follow() {
    if (leaving.aborted) return;
    const query = new URLSearchParams({ model: first.value, ...(second.value && { versus: second.value }) });
    history.replaceState(null, "", `#/try/${task.id}?${String(query).replaceAll("%40", "@")}`);
  }

  refresh();
  return [
    form(
      { class: "card stack", oninput: edited },
      run,
      el("div", { class: "row", oninput: follow }, field("Model", first), field("Compare with", second)),
      inputs.map((input) => input.element),
      el(
        "div",
        { class: "row options" },
        options.map((option) => option.element),
        el("div", { class: "actions" }, stopButton, runButton),
      ),
    ),
    answers,
    code.element,
  ];
}

/** Draws the seed here, so that the snippet repeats the answer and compared models share it. */
function withSeed(values) {
  if (!("seed" in values) || values.seed !== undefined || values.temperature === 0) return values;
  return { ...values, seed: crypto.getRandomValues(new Uint32Array(1))[0] };
}
