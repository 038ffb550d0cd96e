// Marks spans in a text.

import { el } from "../dom.js";

const hues = new Map();

/** A label keeps its colour from one answer to the next. Steps of the golden angle keep neighbours apart. */
function hueOf(label) {
  if (!hues.has(label)) hues.set(label, (180 + hues.size * 137.5) % 360);
  return hues.get(label);
}

/** `spans` are `{start, end, score, label}`, in order. The label is optional. */
export function highlighted(text, spans) {
  const characters = Array.from(text); // the server counts code points, and a string counts UTF-16 units
  const between = (start, end) => characters.slice(start, end).join("");
  const parts = [];
  let position = 0;
  for (const { start, end, score, label } of spans) {
    if (end <= position) continue; // several tokens may share one character
    parts.push(
      between(position, start),
      el(
        "mark",
        { "--hue": hueOf(label), title: `Score ${score.toFixed(3)}` },
        between(Math.max(start, position), end),
        label && el("bdi", { class: "tag" }, label),
      ),
    );
    position = end;
  }
  return el("p", { class: "passage", dir: "auto" }, parts, between(position));
}
