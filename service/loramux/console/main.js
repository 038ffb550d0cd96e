// Shows the view that the address names: #/try/TASK, #/attention, #/adapters/NAME, #/tenants/NAME, #/usage or #/key.

import { adaptersView } from "./adapters/view.js";
import { forgetAnnouncements } from "./announcements.js";
import { get } from "./api.js";
import { attentionView } from "./attention/view.js";
import { el, fill } from "./dom.js";
import { keyView } from "./key-view.js";
import { tenantsView } from "./tenants/view.js";
import { tryView } from "./try/view.js";
import { usageView } from "./usage/view.js";
import { button, failure, heading } from "./widgets.js";

// A view takes `{item, query, me, signal}` and gives its element. `signal` aborts when the caller leaves it.
// A key starts at the first view that names one of its scopes.
const VIEWS = new Map([
  ["try", { open: tryView, scopes: ["infer"] }],
  ["attention", { open: attentionView, scopes: ["infer"] }],
  ["adapters", { open: adaptersView, scopes: ["manage"] }],
  ["tenants", { open: tenantsView, scopes: ["admin"] }],
  ["usage", { open: usageView, scopes: ["manage", "admin"] }],
]);

const main = document.querySelector("main");
let lastPlace = "#/";
let visit = new AbortController();
let me; // whose key is in use, once the server has said

async function show({ moveFocus = true, newKey = false } = {}) {
  visit.abort();
  visit = new AbortController();
  const { signal } = visit;
  const [path, search] = location.hash.split("?");
  let [, name, item] = path.split("/");
  if (name !== "key") lastPlace = path || "#/"; // the query names models, which another key may not have

  main.ariaBusy = "true";
  let view;
  try {
    const caller = me ?? (await get("v1/me"));
    if (signal.aborted) return;
    me = caller;
    if (name !== "key" && (!VIEWS.has(name) || (newKey && !allows(name)))) {
      [name, item] = [[...VIEWS.keys()].find(allows)];
      history.replaceState(null, "", (lastPlace = `#/${name}`));
    }
    drawHeader(name);
    const query = new URLSearchParams(search);
    view = name === "key" ? keyView(changeKey, { me }) : await VIEWS.get(name).open({ item, query, me, signal });
  } catch (error) {
    if (signal.aborted) return;
    if (error.status === 401) me = undefined;
    drawHeader(name);
    if (error.status === 401) view = keyView(changeKey, { refusal: error });
    else view = name === "key" ? keyView(changeKey, {}) : failureView(error);
  }
  if (signal.aborted) return;
  fill(main, view).ariaBusy = null;
  document.title = `${main.querySelector("h1").textContent} · loramux`;
  main.querySelector("[aria-current]")?.scrollIntoView({ block: "nearest", inline: "center" });
  (main.querySelector("[data-first-focus]") ?? (moveFocus ? main.querySelector("h1") : null))?.focus();
}

function allows(name) {
  return VIEWS.get(name).scopes.some((scope) => me?.scopes.includes(scope));
}

function drawHeader(current) {
  for (const link of document.querySelectorAll("header nav a")) {
    const name = link.hash.slice("#/".length);
    link.ariaCurrent = name === current ? "page" : null;
    link.hidden = VIEWS.has(name) && !allows(name);
  }
  const owner = me && (me.tenant === null ? "Admin key" : ["Tenant ", el("strong", {}, me.tenant)]);
  fill(document.querySelector(".owner"), owner);
}

function changeKey() {
  me = undefined;
  forgetAnnouncements();
  if (location.hash.startsWith("#/key")) history.pushState(null, "", lastPlace);
  show({ newKey: true });
}

function failureView(error) {
  const retry = el("div", { class: "actions" }, button("Try again", () => show()));
  return el("div", { class: "stack narrow" }, heading("This view did not load"), failure(error), retry);
}

addEventListener("hashchange", () => show());
show({ moveFocus: false });
