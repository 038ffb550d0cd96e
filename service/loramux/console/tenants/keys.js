// Lists, makes and revokes a tenant's keys.

import { getEveryPage, send } from "../api.js";
import { el, fill } from "../dom.js";
import { time } from "../format.js";
import { button, done, failure, field, note, options, wideField } from "../widgets.js";
import { changeForm } from "./change-form.js";

const SCOPES = [
  ["infer,manage", "infer and manage"],
  ["infer", "infer"],
  ["manage", "manage"],
];

/** The secret is kept nowhere but in this element. */
export function secret(sentence, key) {
  const text = el("code", { class: "command secret" }, key);
  const copy = button("Copy", async () => {
    getSelection().selectAllChildren(text);
    try {
      await navigator.clipboard.writeText(key);
      copy.textContent = "Copied";
    } catch {
      copy.textContent = "Selected: copy it by hand"; // there is no clipboard over plain HTTP
    }
  });
  const advice = el("p", {}, sentence, " Copy the key now: it is not shown again.");
  return el("div", { class: "message stack" }, advice, text, el("div", { class: "actions" }, copy));
}

/** `path` is the tenant's. */
export async function keyCards(path, signal) {
  const list = el("div");
  const outcome = el("div", { class: "outcome", tabindex: -1 });
  const name = el("input", { type: "text", placeholder: "Optional", autocapitalize: "off" });
  const scopes = el("select", {}, options(SCOPES));
  const expiry = el("input", { type: "datetime-local", max: "9999-01-01T00:00" });
  let keys;

  function draw(latest) {
    keys = latest.toSorted((left, right) => Date.parse(right.created_at) - Date.parse(left.created_at));
    const rows = keys.map((key) => row(key, revoke));
    fill(list, rows.length > 0 ? el("ul", { class: "entries keys" }, rows) : note("This tenant has no keys."));
  }

  async function reload() {
    draw(await getEveryPage(`${path}/keys`));
  }

  async function create() {
    const body = {
      name: name.value.trim() || undefined,
      scopes: scopes.value.split(","),
      expires_at: expiry.value ? new Date(expiry.value).toISOString() : undefined,
    };
    const made = await (await send(`${path}/keys`, { method: "POST", body })).json();
    name.value = expiry.value = "";
    return secret(`Created ${made.name || made.id}.`, made.key);
  }

  async function revoke(key) {
    const caption = key.name || key.id;
    if (!confirm(`Revoke ${caption}? Requests that use it will fail.`)) return;
    try {
      await send(`${path}/keys/${encodeURIComponent(key.id)}`, { method: "DELETE" });
      draw(keys.filter(({ id }) => id !== key.id));
      fill(outcome, done(`Revoked ${caption}.`)).focus();
    } catch (error) {
      fill(outcome, failure(error)).focus();
    }
  }

  await reload();
  return [
    el("section", { class: "card stack" }, el("h2", {}, "Keys"), outcome, list),
    changeForm(
      { title: "New key", caption: "Create the key", make: create, reload, signal },
      el(
        "div",
        { class: "row" },
        wideField("Name of the key", name, "Histories show it."),
        wideField("Scopes", scopes),
        wideField("Expires", expiry, "In your time zone. Empty is never."),
      ),
    ),
  ];
}

function row(key, revoke) {
  const expired = key.expires_at && Date.parse(key.expires_at) <= Date.now();
  return el(
    "li",
    {},
    el("strong", {}, el("bdi", {}, key.name || key.id)),
    expired && el("span", { class: "badge trouble" }, "Expired"),
    el(
      "div",
      { class: "actions compact" },
      button("Revoke", () => revoke(key), { class: "danger", "aria-label": `Revoke ${key.name || key.id}` }),
    ),
    el(
      "small",
      {},
      [key.name && key.id, key.scopes.join(" and ")].filter(Boolean).join(" · "),
      el("br"),
      ["Created ", time(key.created_at), " · "],
      key.last_used_at ? ["Last used ", time(key.last_used_at)] : "No use recorded",
      key.expires_at && [expired ? " · Expired " : " · Expires ", time(key.expires_at)],
    ),
  );
}
