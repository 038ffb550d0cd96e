// Runs one request, and shows its answer as it comes.

import { ApiError, BROKEN, events, send } from "../api.js";
import { el, fill } from "../dom.js";
import { counted, failure, note } from "../widgets.js";

/** Gives `{element, done}`. `done` never rejects: a failure is shown in the pane. */
export function answerPane(task, request, values, signal) {
  const title = el("h2", {}, request.model);
  const status = el("span", { class: "status", role: "status" }, "Running…");
  const body = el("div", { class: "stack" });
  const element = el(
    "section",
    { class: "card answer", "aria-busy": "true" },
    el("header", {}, title, status),
    el("div", { class: "stack" }, body, values.seed !== undefined && note(`Seed: ${values.seed}`)),
  );
  let begun = false;
  const began = performance.now();
  const elapsed = () => `${Math.round(performance.now() - began).toLocaleString("en")} ms`;

  async function run() {
    const response = await send(request.path, { method: "POST", body: request.body, signal });
    const answering = response.headers.get("X-Loramux-Model");
    if (answering && answering !== request.model) title.textContent = `${request.model} → ${answering}`;
    begun = true;
    if (task.stream) return follow(response);
    const answer = await response.json().catch(() => Promise.reject(new ApiError(BROKEN)));
    status.textContent = elapsed();
    fill(body, task.draw(answer, values));
  }

  async function follow(response) {
    const untilFirst = elapsed();
    const written = el("span", { class: "written" });
    const prompt = el("span", { class: "prompt" }, task.stream.opening(values));
    fill(body, el("p", { class: "passage", dir: "auto" }, prompt, written));
    const thought = el("span", { dir: "auto" });
    const callArguments = [];
    let tokens = 0;
    let ended = false;
    for await (const event of events(response)) {
      const { text, thinking, calls = [], isToken, finish } = task.stream.read(event);
      if (thinking && !thought.isConnected) body.prepend(aside("thinking", "Thinking", thought));
      thought.append(thinking ?? "");
      written.append(text);
      for (const { index, function: called } of calls) {
        if (called.name) body.append(aside("call", `Calls ${called.name}`, (callArguments[index] = el("code"))));
        callArguments[index].append(called.arguments);
      }
      tokens += isToken;
      if (finish === "length") body.append(note("It reached the limit of new tokens."));
      if (finish) ended = true;
    }
    if (!ended) throw new ApiError(BROKEN);
    status.textContent = `${counted(tokens, "token")} in ${elapsed()}, the first after ${untilFirst}`;
  }

  const done = run()
    .catch((error) => {
      status.textContent = signal.aborted ? "Stopped" : begun ? "Cut off" : "";
      if (!signal.aborted) body.append(failure(error));
    })
    .finally(() => element.removeAttribute("aria-busy"));
  return { element, done };
}

/** A part of a reply that is not its text. */
function aside(kind, caption, content) {
  return el("figure", { class: `aside ${kind}` }, el("figcaption", {}, caption), content);
}
