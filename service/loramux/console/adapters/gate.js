// Shows and edits the examples and bounds that a new version is held to.

import { el, fill } from "../dom.js";
import { button, counted, failure, field, form, note, numberInput, numberOf, options } from "../widgets.js";
import { readExamples } from "./examples.js";

const SCORED_TASKS = [
  "text-classification",
  "token-classification",
  "question-answering",
  "fill-mask",
  "text-generation",
  "summarization",
  "translation",
  "zero-shot-classification",
  "next-sentence-prediction",
];

export function gateForm({ name, versions, traffic, gate }, { setGate, removeGate }) {
  const liveFirst = versions.toSorted((left, right) => (traffic[right.version] ?? 0) - (traffic[left.version] ?? 0));
  const served = liveFirst.flatMap(({ tasks }) => tasks).filter((each) => SCORED_TASKS.includes(each));
  const tasks = [...new Set([gate?.task, ...served].filter(Boolean))];
  const attributes = { class: "card stack", "aria-label": "Gate" };
  if (tasks.length === 0) {
    return el("section", attributes, el("h2", {}, "Gate"), note("A gate cannot score this adapter's tasks."));
  }

  const task = el("select", {}, options(tasks));
  const bound = (value) => numberInput(value, { min: 0, max: 1, placeholder: "None" });
  const minScore = bound(gate?.min_score);
  const maxDrop = bound(gate ? gate.max_drop : 0.01);
  const picker = el("input", { type: "file", hidden: true, accept: ".json,.jsonl,.ndjson", onchange: take });
  const chosen = el("div", { role: "status" });
  let examples;

  async function take() {
    const [file] = picker.files;
    picker.value = ""; // so that choosing the same file again is a change
    try {
      examples = await readExamples(file);
      fill(chosen, el("p", { class: "chosen" }, `${file.name}: ${counted(examples.length, "example")}, not yet saved`));
    } catch (error) {
      examples = undefined;
      fill(chosen, failure({ message: error.message }));
    }
  }

  function save() {
    if (!gate && !examples) return fill(chosen, failure({ message: "Choose a file of examples first." }));
    setGate({ task: task.value, examples, min_score: numberOf(minScore), max_drop: numberOf(maxDrop) });
  }

  const editor = [
    field("Task to score", task),
    el(
      "div",
      { class: "row" },
      field("Lowest score", minScore, "From 0 to 1."),
      field("Largest drop", maxDrop, "Below the live version's."),
    ),
    el(
      "div",
      { class: "actions" },
      el("button", { class: "primary" }, "Save the gate"),
      picker,
      button(gate ? "Replace examples" : "Choose examples", () => picker.click()),
    ),
    chosen,
    note(
      "A JSON or JSON Lines file of ",
      el("code", {}, '{"inputs", "expected"}'),
      ", with at most 10,000 examples and 4 MiB. For CSV, xlsx or CoNLL:",
    ),
    el("code", { class: "command" }, `loramux adapters gate ${name} \\\n  --data FILE --max-drop 0.01`),
  ];
  return form(
    attributes,
    save,
    el("header", {}, el("h2", {}, "Gate"), gate && button("Remove the gate", removeGate, { class: "danger" })),
    gate
      ? el("p", {}, `A new version is scored on ${counted(gate.example_count, "example")} before it gets traffic.`)
      : note("There is none, so a new version is not scored before it gets traffic."),
    gate ? editor : el("details", {}, el("summary", {}, "Add a gate"), el("div", { class: "stack" }, editor)),
  );
}
