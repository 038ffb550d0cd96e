// One adapter: its traffic, versions and history, and the changes that can be made to them.

import { get, send } from "../api.js";
import { el, fill } from "../dom.js";
import { button, failure, heading } from "../widgets.js";
import { rule } from "./format.js";
import { historyList } from "./history.js";
import { trafficForm } from "./traffic.js";
import { uploadForm } from "./upload.js";
import { versionList } from "./versions.js";

export async function adapterDetail(name, { bases, server }) {
  const path = `v1/adapters/${encodeURIComponent(name)}`;
  const outcome = el("div", { class: "outcome", tabindex: -1 });
  const releases = el("div", { class: "stack" });
  const history = el("div");
  let adapter;
  let changing = false;

  async function reload() {
    let changes;
    [adapter, changes] = await Promise.all([get(path), get(`${path}/history?page_size=10`)]);
    fill(releases, trafficForm(adapter, { apply, rollBack }), versionList(adapter, { download, remove }));
    fill(history, historyList(changes));
  }

  /** The control that was used is drawn again, so the focus goes to what happened. */
  function report(message) {
    fill(outcome, message).focus();
  }

  /** Sends the revision on show, so that a change made meanwhile by someone else is never overwritten. */
  function sendChange(method, tail, body) {
    return send(path + tail, { method, body, headers: { "If-Match": `"${adapter.revision}"` } });
  }

  async function change(method, tail, body, describe) {
    if (changing) return;
    changing = true;
    try {
      await sendChange(method, tail, body);
      await reload();
      report(el("p", { class: "message", role: "status" }, describe()));
    } catch (error) {
      await reportFailure(error);
    } finally {
      changing = false;
    }
  }

  async function reportFailure(error) {
    if (error.code !== "stale_revision") return report(failure(error));
    const message = "Someone else changed this adapter, so your change was not made. This is its state now.";
    report(failure(await reload().then(() => ({ message }), (later) => later)));
  }

  function apply(weights) {
    change("PUT", "/traffic", { weights }, () => `Traffic is now ${rule(adapter.traffic)}.`);
  }

  function rollBack() {
    change("POST", "/rollback", undefined, () => `Rolled back to ${rule(adapter.traffic)}.`);
  }

  function remove({ version }) {
    if (!confirm(`Delete ${name}@${version}? Its weights will be erased.`)) return;
    change("DELETE", `/versions/${version}`, undefined, () => `Deleted ${name}@${version}.`);
  }

  function removeAll() {
    if (!confirm(`Delete ${name} and all its versions? Requests that name it will fail.`)) return;
    sendChange("DELETE", "").then(() => location.assign("#/adapters"), reportFailure);
  }

  /** A plain link could not carry the key. */
  async function download({ version }) {
    try {
      const archive = await (await send(`${path}/versions/${version}/archive`)).blob();
      const href = URL.createObjectURL(archive);
      el("a", { href, download: `${name}-${version}.zip` }).click();
      setTimeout(() => URL.revokeObjectURL(href), 60_000);
    } catch (error) {
      report(failure(error));
    }
  }

  await reload();
  return el(
    "div",
    { class: "stack medium" },
    el("a", { href: "#/adapters", class: "back" }, "← All adapters"),
    heading(name),
    outcome,
    releases,
    uploadForm({ bases, server, adapter, onUploaded: () => reload().then(() => fill(outcome)) }),
    history,
    el("div", { class: "actions" }, button("Delete this adapter", removeAll, { class: "danger" })),
  );
}
