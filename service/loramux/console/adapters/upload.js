// Uploads a folder or an archive as a new version.

import { postForm } from "../api.js";
import { el, fill } from "../dom.js";
import { size } from "../format.js";
import { button, counted, failure, field, form, lines, nameInput, note, options, wideField } from "../widgets.js";
import { activationSelect, addVersion } from "./adding.js";
import { chosenFiles, droppedFiles, filesToSend, suggestedName } from "./files.js";

const HEAD_TASKS = [["", "As the files say"], "text-classification", "token-classification", "question-answering"];

/**
 * Gives the form, and `forget`, which removes a result that no longer holds.
 * With `adapter`, the form adds a version to it. `destination` is as for `addVersion`.
 */
export function uploadForm({ bases, server, adapter, destination }) {
  const name = nameInput(adapter?.name);
  const base = el("select", {}, options(bases));
  const lastBase = adapter?.versions.at(-1).base;
  if (bases.includes(lastBase)) base.value = lastBase;
  const activate = activationSelect();
  const task = el("select", {}, options(HEAD_TASKS));
  const labels = el("textarea", { rows: 2, "--rows": 2, dir: "auto", placeholder: "As the files say" });
  const otherBase = el("input", { type: "checkbox" });
  const outcome = el("div", { class: "stack outcome", role: "status" });
  const summary = el("p", { class: "chosen", role: "status" });
  let files = [];
  let suggestion = "";

  function take(found) {
    if (fields.disabled) return;
    if (found.length === 0) return fill(outcome, failure({ message: "There are no files in that." }));
    files = filesToSend(found, server.adapter_file_names);
    const bytes = files.reduce((sum, { file }) => sum + file.size, 0);
    const others = found.length - files.length;
    summary.textContent = bytes
      ? `${files.map(({ file }) => file.name).join(", ")} (${size(bytes)})` +
        (others ? `\n${counted(others, "other file")} will not be sent.` : "")
      : "This does not look like one adapter. Upload sends only the file names, to learn why.";
    if (!adapter && name.value === suggestion) name.value = suggestion = suggestedName(found);
    fill(outcome);
  }

  async function upload() {
    if (fields.disabled) return;
    if (files.length === 0) return fill(outcome, failure({ message: "Drop or choose the adapter's files first." }));
    const parts = new FormData();
    for (const { path, file } of files) parts.append("files", file, path);
    if (task.value) parts.append("task", task.value);
    if (labels.value.trim()) parts.append("labels", JSON.stringify(lines(labels.value)));
    const query = new URLSearchParams({ base: base.value, ...(activate.value && { activate: activate.value }) });
    if (otherBase.checked) query.set("allow_other_base", "true");
    const progress = el("progress", { "aria-label": "Upload", value: 0 });
    const stage = note("Sending…");
    fill(outcome, progress, stage);
    const post = (headers) =>
      postForm(`v1/adapters/${name.value}/versions?${query}`, parts, headers, (share) => {
        progress.value = share;
        if (share === 1) stage.textContent = "The server is checking it…";
      });
    fields.disabled = true;
    if (await addVersion(name.value, "uploaded", post, outcome, destination)) clear();
    fields.disabled = false;
  }

  /** All but the base was meant for those files only. */
  function clear() {
    files = [];
    name.value = name.defaultValue;
    suggestion = summary.textContent = activate.value = task.value = labels.value = "";
    otherBase.checked = false;
  }

  const fields = el(
    "fieldset",
    { class: "stack" },
    dropZone(take, (error) => fill(outcome, failure(error)), summary),
    el(
      "div",
      { class: "row" },
      !adapter && field("Name", name),
      field("Base", base),
      wideField("Traffic it takes", activate),
    ),
    field(["Allow an adapter made for another checkpoint (", el("code", {}, "allow_other_base"), ")"], otherBase),
    el(
      "details",
      {},
      el("summary", {}, "Task and label names"),
      el("div", { class: "row" }, field("Task", task), field("Labels, one a line", labels)),
    ),
  );
  const element = form(
    { class: "card stack", "aria-label": "Upload" },
    upload,
    el("h2", {}, adapter ? "Upload a new version" : "Upload an adapter"),
    fields,
    el("div", { class: "actions" }, el("button", { class: "primary" }, "Upload")),
    outcome,
  );
  return { element, forget: () => fields.disabled || fill(outcome) };
}

function dropZone(take, onFailure, summary) {
  const picker = (caption, attributes) => {
    const input = el("input", { type: "file", hidden: true, ...attributes });
    input.addEventListener("change", () => {
      take(chosenFiles(input));
      input.value = ""; // so that choosing the same folder again is a change
    });
    return [input, button(caption, () => input.click())];
  };
  const zone = el(
    "div",
    {
      class: "drop",
      ondragover: (event) => {
        event.preventDefault();
        zone.classList.add("over");
      },
      ondragleave: () => zone.classList.remove("over"),
      ondrop: (event) => {
        event.preventDefault();
        zone.classList.remove("over");
        droppedFiles(event.dataTransfer).then(take, onFailure);
      },
    },
    el("p", {}, "Drop the folder that PEFT or AdapterHub saved, or a zip or tar of it."),
    el(
      "div",
      { class: "actions" },
      picker("Choose a folder", { webkitdirectory: true }),
      picker("Choose files", { multiple: true }),
    ),
    summary,
  );
  return zone;
}
