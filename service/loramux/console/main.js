// Shows the view that the address names: #/try/TASK, #/attention, #/adapters/NAME or #/key.

import { adaptersView } from "./adapters/view.js";
import { attentionView } from "./attention/view.js";
import { el, fill } from "./dom.js";
import { keyView } from "./key-view.js";
import { tryView } from "./try/view.js";
import { button, failure, heading } from "./widgets.js";

// A view takes `{item, query, signal}` and gives its element. `signal` aborts when the caller leaves it.
const VIEWS = new Map([
  ["try", tryView],
  ["attention", attentionView],
  ["adapters", adaptersView],
  ["key", () => keyView(() => location.assign(lastPlace))],
]);

const main = document.querySelector("main");
let lastPlace = "#/try";
let visit = new AbortController();

async function show({ moveFocus = true } = {}) {
  visit.abort();
  visit = new AbortController();
  const { signal } = visit;
  const [path, search] = location.hash.split("?");
  const [, asked, item] = path.split("/");
  const name = VIEWS.has(asked) ? asked : "try";
  if (name !== "key") lastPlace = path || "#/try"; // the query names models, which another key may not have
  for (const link of document.querySelectorAll("header nav a")) {
    link.ariaCurrent = link.hash === `#/${name}` ? "page" : null;
  }

  main.ariaBusy = "true";
  let view;
  try {
    view = await VIEWS.get(name)({ item, query: new URLSearchParams(search), signal });
  } catch (error) {
    view = error.status === 401 ? keyView(show, error) : failureView(error);
  }
  if (signal.aborted) return;
  fill(main, view).ariaBusy = null;
  document.title = `${main.querySelector("h1").textContent} · loramux`;
  main.querySelector("[aria-current]")?.scrollIntoView({ block: "nearest", inline: "center" });
  (main.querySelector("[data-first-focus]") ?? (moveFocus ? main.querySelector("h1") : null))?.focus();
}

function failureView(error) {
  const retry = el("div", { class: "actions" }, button("Try again", () => show()));
  return el("div", { class: "stack narrow" }, heading("This view did not load"), failure(error), retry);
}

addEventListener("hashchange", () => show());
show({ moveFocus: false });
