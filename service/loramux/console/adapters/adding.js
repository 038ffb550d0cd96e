// What an upload and a blend share: they add a version, and say what came of it.

import { announce } from "../announcements.js";
import { ifMatch } from "../api.js";
import { el, fill } from "../dom.js";
import { failure, notRefreshed, options } from "../widgets.js";
import { notices, rule, STALE } from "./format.js";

const ACTIVATION = [
  ["", "All, unless held back"],
  ["false", "None for now"],
  ["true", "All"],
];

export function activationSelect() {
  return el("select", {}, options(ACTIVATION));
}

/**
 * `post` takes headers and gives `{status, body}`. `verb` is "uploaded" or "blended". Gives whether it succeeded.
 * `destination` is the view: `revisionOf(name)` as it shows that adapter, `reload`, and its `signal`.
 */
export async function addVersion(name, verb, post, outcome, { revisionOf, reload, signal }) {
  let made, messages, stale;
  try {
    made = await post(ifMatch(revisionOf(name)));
    messages = describe(made, verb);
  } catch (error) {
    stale = error.code === "stale_revision";
    messages = failure(stale ? STALE : error);
  }
  const trouble = (made || stale) && !signal.aborted && (await reload().catch(notRefreshed));
  if (signal.aborted) announce(!made && el("p", {}, el("strong", {}, name), ` was not ${verb}.`), messages);
  else fill(outcome, messages, trouble);
  return Boolean(made);
}

function describe({ status, body }, verb) {
  const id = `${body.name}@${body.version}`;
  const href = `#/adapters/${body.name}`;
  const message = el(
    "p",
    { class: "message" },
    location.hash === href ? id : el("a", { href }, id),
    status === 201 ? ` is ${verb}.` : " already has this content.",
    Object.keys(body.traffic).length > 0 ? ` Traffic is now ${rule(body.traffic)}.` : " No version has traffic.",
    body.evaluation?.state === "running" && " The gate will score it.",
  );
  return [message, notices(body.notices)];
}
