// Shows a request as code, ready to copy.

import { el } from "../dom.js";
import { hasKey } from "../key.js";
import { button, note } from "../widgets.js";
import { WRITERS } from "./snippets.js";

let language = "curl";

/** Gives `{element, show}`. */
export function codePanel(server) {
  const code = el("code");
  const status = el("span", { class: "status", role: "status" });
  const behind = note("This request gave the answer above. Run again to send your changes.");
  let request;
  const tabs = Object.keys(WRITERS).map((name) =>
    button(name, () => {
      language = name;
      refresh();
    }),
  );

  function show(shown, formDiffers) {
    request = shown;
    behind.hidden = !formDiffers;
    refresh();
  }

  function refresh() {
    code.textContent = WRITERS[language](request, server);
    status.textContent = "";
    for (const tab of tabs) tab.setAttribute("aria-pressed", tab.textContent === language);
  }

  async function copy() {
    try {
      await navigator.clipboard.writeText(code.textContent);
      status.textContent = "Copied";
    } catch {
      // Over plain HTTP, browsers give the clipboard only to pages on localhost.
      getSelection().selectAllChildren(code);
      status.textContent = document.execCommand("copy") ? "Copied" : "Selected: copy it with the keyboard";
    }
  }

  const element = el(
    "section",
    { class: "card code", "aria-label": "The request as code" },
    el(
      "header",
      {},
      el("div", { class: "tabs", role: "group", "aria-label": "Language" }, tabs),
      status,
      button("Copy", copy),
    ),
    behind,
    el("pre", {}, code),
    hasKey() && note("Set ", el("code", {}, "LORAMUX_KEY"), " to your key first."),
  );
  return { element, show };
}
