// A card whose button makes one change, and which says what came of it.

import { announce } from "../announcements.js";
import { el, fill } from "../dom.js";
import { failure, form, notRefreshed } from "../widgets.js";

/** `make` makes the change and gives what to show. That may be a secret, so it is shown whatever happens next. */
export function changeForm({ title, caption, make, reload, signal }, ...fields) {
  const outcome = el("div", { class: "stack", role: "status" });
  let sending = false;

  async function submit() {
    if (sending) return;
    sending = true;
    const messages = await make().then(async (made) => [made, await reload().catch(notRefreshed)], failure);
    sending = false;
    if (signal.aborted) announce(messages);
    else fill(outcome, messages);
  }

  const onclick = (event) => event.detail > 1 && event.preventDefault(); // a double-click makes one change
  return form(
    { class: "card stack", "aria-label": title },
    submit,
    el("h2", {}, title),
    fields,
    el("div", { class: "actions" }, el("button", { class: "primary", onclick }, caption)),
    outcome,
  );
}
