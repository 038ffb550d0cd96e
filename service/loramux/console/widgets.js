// Small pieces that several views share.

import { el, fill } from "./dom.js";

const ROWS_SHOWN = 100;
const FILTER_FROM = 10;

let fieldCount = 0;

export function field(label, control, hint) {
  control.id = `field-${++fieldCount}`;
  if (hint) control.setAttribute("aria-describedby", `${control.id}-hint`);
  const caption = el("label", { for: control.id }, label);
  if (control.type === "checkbox") return el("div", { class: "field check" }, control, caption);
  return el("div", { class: "field" }, caption, control, hint && el("small", { id: `${control.id}-hint` }, hint));
}

export function wideField(label, control, hint) {
  const element = field(label, control, hint);
  element.classList.add("wide");
  return element;
}

export function nameInput(value) {
  return el("input", {
    type: "text",
    required: true,
    value,
    pattern: "[A-Za-z0-9][A-Za-z0-9._\\-]{0,62}",
    title: "Up to 63 letters, digits, dots, hyphens and underscores, starting with a letter or digit.",
    autocapitalize: "off",
    spellcheck: "false",
  });
}

export function numberInput(value, attributes) {
  return el("input", { type: "number", step: "any", value, ...attributes });
}

/** Null if the input is empty. */
export function numberOf(input) {
  return input.value === "" ? null : input.valueAsNumber;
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

export function done(sentence) {
  return el("p", { class: "message", role: "status" }, sentence);
}

export function warning(sentence, action) {
  return el("div", { class: "message warning" }, el("p", {}, sentence), action);
}

/** Goes beside the result of a change, which stands whether or not the page could be read again. */
export function notRefreshed(error) {
  return warning(["The page could not be refreshed, so parts of it may be out of date. ", prose(error.message)]);
}

/** `rows` are lists of cells. It scrolls sideways where it does not fit, so it takes the focus. */
export function table(label, headings, rows, attributes = {}) {
  const head = el("tr", {}, headings.map((text) => el("th", { scope: "col" }, text)));
  const body = rows.map((cells) => el("tr", {}, cells.map((cell) => el("td", {}, cell))));
  return el(
    "div",
    { class: "scrolls", role: "region", "aria-label": label, tabindex: 0 },
    el("table", attributes, el("thead", {}, head), el("tbody", {}, body)),
  );
}

/** Gives a card, and `show`, which lists named things in it. `row` draws one. */
export function searchableList({ title, noun, none, row }) {
  const filter = el("input", { type: "search", "aria-label": `Find ${noun}s`, placeholder: "Find", oninput: draw });
  const list = el("div", { class: "stack" });
  let items;

  function draw() {
    const matching = items.filter(({ name }) => name.toLowerCase().includes(filter.value.trim().toLowerCase()));
    filter.hidden = items.length < FILTER_FROM && !filter.value;
    fill(
      list,
      matching.length > 0
        ? el("ul", { class: `entries ${noun}s` }, matching.slice(0, ROWS_SHOWN).map(row))
        : note(items.length ? `No ${noun} has that in its name.` : none),
      matching.length > ROWS_SHOWN && note(`And ${counted(matching.length - ROWS_SHOWN, "other")}. Find one by name.`),
    );
  }

  function show(latest) {
    items = latest;
    draw();
  }

  return { element: el("section", { class: "card stack" }, el("header", {}, el("h2", {}, title), filter), list), show };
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
