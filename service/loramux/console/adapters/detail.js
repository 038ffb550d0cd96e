// One adapter's releases: its versions, traffic, gate and history, and the changes that can be made to them.

import { leaveFor } from "../announcements.js";
import { get, ifMatch, send } from "../api.js";
import { el, fill } from "../dom.js";
import { button, done, failure, heading, notRefreshed, warning } from "../widgets.js";
import { rule, STALE } from "./format.js";
import { gateForm } from "./gate.js";
import { describeChange, historyList } from "./history.js";
import { trafficForm } from "./traffic.js";
import { uploadForm } from "./upload.js";
import { versionList } from "./versions.js";

const SCORING_POLL_MS = 1000;
const POLL_MS = 5000;
const VERDICTS = ["gate_passed", "gate_failed"];

export async function adapterDetail(name, { bases, server, me, signal }) {
  const path = `v1/adapters/${encodeURIComponent(name)}`;
  const outcome = el("div", { class: "stack outcome", tabindex: -1 });
  const news = el("div", { class: "news", role: "status" });
  const releases = el("div");
  const controls = el("div", { class: "stack", oninput: () => (editing = true) });
  const history = el("div");
  const stats = new Map(); // by version
  let adapter; // as the page shows it, which is what every change is made against
  let versions;
  let upload;
  let changing = false;
  let editing = false;
  let scoring = false;
  let timer;

  const getHistory = () => get(`${path}/history?page_size=10`);
  const isScoring = ({ versions }) => versions.some(({ evaluation }) => evaluation?.state === "running");

  function draw(latest) {
    adapter = latest;
    editing = false;
    scoring = isScoring(adapter);
    versions = versionList(adapter, { me, stats, promote, rollBack, download, remove });
    fill(releases, versions.element);
    fill(controls, trafficForm(adapter, setTraffic), gateForm(adapter, { setGate, removeGate }));
    fill(news);
    upload?.forget();
    pollLater();
  }

  async function reload() {
    const [latest, changes] = await Promise.all([get(path), getHistory()]);
    if (!adapter || latest.revision >= adapter.revision) {
      // What was just drawn from a change's own answer may already be in use.
      if (JSON.stringify(latest) !== JSON.stringify(adapter)) draw(latest);
      fill(history, historyList(changes));
    }
    loadStats(latest.versions).catch(() => {}); // the next poll asks again
  }

  /** One at a time, since there may be hundreds. A version that gets no requests is asked about once. */
  async function loadStats(listed) {
    for (const { version } of listed.toReversed()) {
      const inUse = version in adapter.traffic || version === adapter.shadow?.version;
      if (signal.aborted || (stats.has(version) && !inUse)) continue;
      stats.set(version, await get(`${path}/versions/${version}/stats`));
      versions.showStats(version);
    }
  }

  function pollLater(delay = scoring ? SCORING_POLL_MS : POLL_MS) {
    clearTimeout(timer);
    if (signal.aborted) return;
    timer = setTimeout(async () => {
      if (!document.hidden && !changing && !signal.aborted) await poll().catch(() => {}); // the next one may get through
      pollLater();
    }, delay);
  }

  /** Figures and verdicts are shown as they come. Other changes wait to be asked for, so no button changes unseen. */
  async function poll() {
    const shown = adapter;
    const latest = await get(path);
    const changes = latest.revision !== shown.revision && (await getHistory());
    if (adapter !== shown || changing) return;
    scoring = isScoring(latest);
    latest.versions.forEach(versions.showEvaluation);
    if (changes) {
      fill(history, historyList(changes));
      const unseen = changes.items.filter(({ id }) => id > shown.revision);
      const verdictsOnly = unseen.length > 0 && unseen.every(({ action }) => VERDICTS.includes(action));
      if (verdictsOnly && !editing) showVerdict(latest, unseen[0]);
      else offerNews(latest, unseen[0]);
    }
    await loadStats(latest.versions);
  }

  function showVerdict(latest, verdict) {
    const focused = document.activeElement;
    draw(latest);
    const sentence = `${describeChange(verdict)}. Traffic is now ${rule(latest.traffic)}.`;
    fill(outcome, verdict.action === "gate_passed" ? done(sentence) : failure({ message: sentence }));
    if (!focused.isConnected) outcome.focus({ preventScroll: true });
  }

  function offerNews({ revision, traffic }, newest) {
    if (news.firstChild?.dataset.revision === String(revision)) return;
    const showIt = () => reload().then(() => report(), (error) => report(failure(error)));
    const what = newest ? `${describeChange(newest)}. ` : "";
    const sentence = `This page is out of date. ${what}Traffic is now ${rule(traffic)}.`;
    const message = warning(sentence, button("Show it", showIt));
    message.dataset.revision = revision;
    fill(news, message);
  }

  /** The control that was used is drawn again, so the focus goes to what happened. */
  function report(...messages) {
    fill(outcome, messages).focus();
  }

  /** Sends the revision on show, so that a change made meanwhile by someone else is never overwritten. */
  function sendChange(method, tail, body) {
    return send(path + tail, { method, body, headers: ifMatch(adapter.revision) });
  }

  /** `make` makes the change and gives the sentence that says so, or nothing if there is none to show here. */
  async function change(make) {
    if (changing) return;
    changing = true;
    try {
      const sentence = await make();
      if (!sentence) return;
      const trouble = await reload().catch(notRefreshed);
      report(done(sentence), trouble);
    } catch (error) {
      const stale = error.code === "stale_revision";
      const trouble = stale && (await reload().catch(notRefreshed));
      report(failure(stale ? STALE : error), trouble);
    } finally {
      changing = false;
    }
  }

  /** Draws the adapter that a change of rule answers with, and says what that change ended. */
  async function drawRule(opening, response) {
    const before = adapter;
    draw(await response.json());
    const ended = ["shadow", "guard"].filter((part) => before[part] && !adapter[part]);
    return [`${opening} ${rule(adapter.traffic)}.`, ...ended.map((part) => `The ${part} has ended.`)].join(" ");
  }

  function setTraffic(body) {
    change(async () => {
      const response = await sendChange("PUT", "/traffic", body).catch((error) => {
        if (error.code !== "needs_force") throw error;
        const reason = error.message.replace(/ To give it traffic all the same.*/, "").replaceAll("`", "");
        const question = `${reason}\n\nSet the traffic to ${rule(body.weights)} anyway?`;
        return confirm(question) && sendChange("PUT", "/traffic?force=true", body);
      });
      return response && drawRule("Traffic is now", response);
    });
  }

  /** It ends the canary, and so the guard. Another version's shadow goes on. */
  function promote({ version }) {
    setTraffic({ weights: { [version]: 100 }, shadow: adapter.shadow?.version === version ? null : adapter.shadow });
  }

  function rollBack() {
    change(async () => drawRule("Rolled back to", await sendChange("POST", "/rollback")));
  }

  /** Without `examples`, the gate keeps those that it has. */
  function setGate({ examples, ...settings }) {
    change(async () => {
      const kept = adapter.gate ? await get(`${path}/gate`) : {};
      const parameters = kept.task === settings.task ? kept.parameters : undefined;
      await sendChange("PUT", "/gate", { ...settings, examples: examples ?? kept.examples, parameters });
      return "The gate is set.";
    });
  }

  function removeGate() {
    if (!confirm(`Remove the gate of ${name}? Its examples will be erased.`)) return;
    change(async () => {
      await sendChange("DELETE", "/gate");
      draw({ ...adapter, gate: null });
      return "The gate is removed.";
    });
  }

  function remove({ version }) {
    if (!confirm(`Delete ${name}@${version}? Its weights will be erased.`)) return;
    change(async () => {
      await sendChange("DELETE", `/versions/${version}`);
      const left = adapter.versions.filter((each) => each.version !== version);
      if (left.length === 0) return leaveFor("#/adapters", done(`Deleted ${name}@${version}, and with it ${name}.`));
      draw({ ...adapter, versions: left });
      return `Deleted ${name}@${version}.`;
    });
  }

  function removeAll() {
    if (!confirm(`Delete ${name} and all its versions? Requests that name it will fail.`)) return;
    change(async () => {
      await sendChange("DELETE", "");
      leaveFor("#/adapters", done(`Deleted ${name}.`));
    });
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
  document.addEventListener("visibilitychange", () => pollLater(0), { signal });
  const destination = {
    revisionOf: () => adapter.revision,
    reload: () => reload().finally(() => fill(outcome)),
    signal,
  };
  upload = uploadForm({ bases, server, adapter, destination });
  const page = el(
    "div",
    { class: "stack" },
    el("a", { href: "#/adapters", class: "back" }, "← All adapters"),
    heading(name),
    outcome,
    news,
    el(
      "div",
      { class: "releases" },
      releases,
      el("div", { class: "stack" }, controls, upload.element),
      history,
    ),
    el(
      "div",
      { class: "actions" },
      el("a", { class: "button", href: `#/usage?adapter=${name}&group=version` }, "Its usage"),
      button("Delete this adapter", removeAll, { class: "danger" }),
    ),
  );
  page.addEventListener("click", ignoreSecondClick, { capture: true });
  return page;
}

/** The page may be drawn again within a double-click, whose second half would then make another change. */
function ignoreSecondClick(event) {
  if (event.detail < 2 || !event.target.closest("button, a")) return;
  event.preventDefault();
  event.stopPropagation();
}
