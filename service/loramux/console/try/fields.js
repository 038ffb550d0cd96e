// Turns a task's field into a control, and reads its value.

import { el } from "../dom.js";
import { field, lines, options } from "../widgets.js";

const KINDS = {
  text: {
    control: ({ rows = 2, optional }) =>
      el("textarea", { rows, "--rows": rows, required: !optional, dir: "auto", placeholder: optional && "Optional" }),
    read: ({ value }) => value,
  },
  lines: {
    control: () => el("textarea", { rows: 3, "--rows": 3, required: true, dir: "auto" }),
    read: ({ value }) => lines(value),
  },
  json: {
    control: ({ placeholder }) => el("textarea", { rows: 2, "--rows": 2, placeholder, spellcheck: "false" }),
    read: (control) => {
      control.setCustomValidity("");
      try {
        return control.value.trim() ? JSON.parse(control.value) : undefined;
      } catch (error) {
        return control.setCustomValidity(`This is not JSON: ${error.message}`);
      }
    },
  },
  word: {
    control: ({ placeholder }) => el("input", { type: "text", placeholder, autocapitalize: "off" }),
    read: ({ value }) => value.trim() || undefined,
  },
  number: {
    control: ({ min, max, step, placeholder }) => el("input", { type: "number", min, max, step, placeholder }),
    read: ({ value }) => (value === "" ? undefined : Number(value)),
  },
  choice: { control: ({ choices }) => el("select", {}, options(choices)), read: ({ value }) => value },
  check: { control: () => el("input", { type: "checkbox" }), read: ({ checked }) => checked || undefined },
};

/** Gives `{name, element, read, typed}`. `typed` gives what to pass as `saved` to have the field back. */
export function taskField(description, saved = description.value) {
  const kind = KINDS[description.type];
  const control = kind.control(description);
  const property = description.type === "check" ? "checked" : "value";
  if (saved !== undefined) control[property] = saved;
  const read = () => (description.optional && control.value === "" ? undefined : kind.read(control));
  return { name: description.name, element: field(description.label, control), read, typed: () => control[property] };
}
