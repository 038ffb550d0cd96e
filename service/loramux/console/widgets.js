// Small pieces that several views share.

import { el } from "./dom.js";

let fieldCount = 0;

export function field(label, control, hint) {
  control.id = `field-${++fieldCount}`;
  if (hint) control.setAttribute("aria-describedby", `${control.id}-hint`);
  const caption = el("label", { for: control.id }, label);
  if (control.type === "checkbox") return el("div", { class: "field check" }, control, caption);
  return el("div", { class: "field" }, caption, control, hint && el("small", { id: `${control.id}-hint` }, hint));
}

export function wideField(label, control) {
  const element = field(label, control);
  element.classList.add("wide");
  return element;
}

/** `choices` are `[value, caption]` pairs, or strings that are both. */
export function options(choices) {
  return choices.map((choice) => {
    const [value, caption] = Array.isArray(choice) ? choice : [choice, choice];
    return el("option", { value }, caption);
  });
}

export function button(caption, onclick, attributes = {}) {
  return el("button", { type: "button", onclick, ...attributes }, caption);
}

/** A view's title. It takes the focus when the view opens. */
export function heading(title, summary) {
  return el("div", { class: "heading" }, el("h1", { tabindex: -1 }, title), summary && el("p", {}, summary));
}

/** The server's messages mark names with backticks. */
export function prose(message) {
  return message.split(/`([^`]+)`/).map((part, index) => (index % 2 ? el("code", {}, part) : part));
}

export function failure(error) {
  const cause = [error.status, error.code].filter(Boolean).join(" ");
  return el(
    "div",
    { class: "message failure", role: "alert" },
    el("p", {}, prose(error.message)),
    cause && el("small", {}, cause),
    [401, 403].includes(error.status) && [" ", el("a", { href: "#/key" }, "Use another key")],
  );
}

export function note(...content) {
  return el("p", { class: "note" }, content);
}

/** `rows` are `{label, score}`. A score may be a regression's output, so it is shown as a plain number. */
export function bars(rows) {
  const items = rows.map(({ label, score }) =>
    el(
      "li",
      {},
      el("bdi", { class: "label" }, label),
      el("span", { class: "bar", "--share": Math.min(1, Math.max(0, score)) }),
      el("span", { class: "score" }, score.toFixed(3)),
    ),
  );
  return el("ol", { class: "bars" }, items);
}

export function lines(text) {
  return text
    .split("\n")
    .map((line) => line.trim())
    .filter(Boolean);
}

export function counted(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

/** Ctrl+Enter or ⌘+Enter submits, since Enter alone starts a line in a text area. */
export function form(attributes, submit, ...children) {
  const onsubmit = (event) => {
    event.preventDefault();
    submit();
  };
  const onkeydown = (event) => {
    if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
    event.preventDefault();
    event.currentTarget.requestSubmit();
  };
  return el("form", { ...attributes, onsubmit, onkeydown }, children);
}
