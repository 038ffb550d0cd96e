// Draws each kind of answer.

import { el } from "../dom.js";
import { bars, counted, note } from "../widgets.js";
import { highlighted } from "./highlights.js";

const VALUES_SHOWN = 6;

export function candidates(answer) {
  const masks = Array.isArray(answer[0]) ? answer : [answer];
  return masks.map((mask, index) => [
    masks.length > 1 && el("h3", {}, `Mask ${index + 1}`),
    bars(mask.map(({ token_str, score }) => ({ label: token_str.trim() || JSON.stringify(token_str), score }))),
  ]);
}

export function entities(found, text) {
  const spans = found.map((entity) => ({ ...entity, label: entity.entity_group ?? entity.entity }));
  return [highlighted(text, spans), found.length === 0 && note("Nothing was tagged.")];
}

export function extracts(answer, context) {
  const found = [answer].flat();
  if (found.length === 0) return note("No answer was found.");
  return [
    highlighted(context, found.slice(0, 1)),
    bars(found.map(({ answer, score }) => ({ label: answer, score }))),
  ];
}

export function passage(text) {
  return el("p", { class: "passage", dir: "auto" }, text);
}

export function vectors(all) {
  const dot = (left, right) => left.reduce((sum, value, index) => sum + value * right[index], 0);
  const length = (vector) => Math.sqrt(dot(vector, vector));
  const [first, second] = all;
  return [
    second && bars([{ label: "Cosine similarity", score: dot(first, second) / length(first) / length(second) }]),
    all.map((vector) => {
      // A few dimensions are often far larger than the rest, so the scale is set by the typical one.
      const scale = (2 * length(vector)) / Math.sqrt(vector.length);
      const cells = vector.map((value) =>
        el("span", { class: value < 0 && "negative", "--share": Math.min(1, Math.abs(value) / scale) }),
      );
      const start = vector.slice(0, VALUES_SHOWN).map((value) => value.toFixed(3));
      return el(
        "figure",
        { class: "vector" },
        el("div", { class: "cells", "aria-hidden": "true" }, cells),
        el(
          "figcaption",
          {},
          `${counted(vector.length, "dimension")}, length ${length(vector).toFixed(3)}: `,
          el("code", {}, `[${start.join(", ")}, …]`),
        ),
      );
    }),
  ];
}
