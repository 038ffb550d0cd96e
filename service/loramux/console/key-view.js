// Asks for a key.

import { el } from "./dom.js";
import { hasKey, setKey } from "./key.js";
import { button, failure, field, form, heading } from "./widgets.js";

/** `me` is whose key is in use, if that is known. `refusal` is the 401 that led here, if one did. */
export function keyView(done, { me, refusal }) {
  const input = el("input", {
    type: "password",
    required: true,
    autocomplete: "off",
    pattern: "\\s*[!-~]+\\s*",
    title: "A key is ASCII, without spaces.",
    "data-first-focus": true,
  });
  const use = (secret) => {
    setKey(secret);
    done();
  };
  let summary = hasKey() ? "A key is in use." : "No key is in use. A server without an admin key needs none.";
  if (me?.tenant === null) summary = "The admin key is in use.";
  else if (me?.key_id) summary = `In use: ${me.key_name || me.key_id} of ${me.tenant}, for ${me.scopes.join(" and ")}.`;
  if (refusal) summary = "This server needs a tenant's key, or the admin key.";
  return el(
    "div",
    { class: "stack narrow" },
    heading("Key", summary),
    refusal && hasKey() && el("div", {}, failure({ message: refusal.message })),
    form(
      { class: "card stack" },
      () => use(input.value.trim()),
      field("API key", input, "It is kept until you close this tab, and sent only to this server."),
      el(
        "div",
        { class: "actions" },
        el("button", { class: "primary" }, "Use this key"),
        hasKey() && button("Forget the key", () => use("")),
      ),
    ),
  );
}
