// The words of a text, each shaded by how much the chosen one looks at it.

import { el, fill } from "../dom.js";
import { bars, button, note } from "../widgets.js";
import { piecesOf } from "./tokens.js";
import { attentionFrom, wordsOf } from "./words.js";

const BARS_SHOWN = 6;
const FIRST_CHOICE = "it";
const STEPS = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1 };

/** Gives `{element, show}`. The chosen word stays chosen when only the weights change. */
export function sentence() {
  const row = el("div", { class: "words", role: "group", "aria-label": "Words", dir: "auto", onkeydown: step });
  const ranking = el("div", { class: "stack", "aria-live": "polite" });
  let words = [];
  let buttons = [];
  let weights;
  let chosen;

  function show(answer, source) {
    const found = wordsOf(piecesOf(answer.tokens, source));
    if (JSON.stringify(found) !== JSON.stringify(words)) {
      words = found;
      buttons = words.map(({ text, special }, index) =>
        button(text, () => choose(index), { class: special && "special" }),
      );
      fill(row, buttons);
      chosen = words.findIndex((word) => word.text === FIRST_CHOICE);
      if (chosen < 0) chosen = Math.max(0, words.findLastIndex((word) => !word.special));
    }
    weights = answer.weights;
    choose(chosen);
  }

  function choose(index) {
    chosen = index;
    const shares = attentionFrom(words[chosen], words, weights);
    // Special tokens often take most of a head's attention, and would leave every word pale.
    const darkest = Math.max(...shares.filter((_, each) => !words[each].special), Number.EPSILON);
    buttons.forEach((control, each) => {
      control.style.setProperty("--share", Math.min(1, shares[each] / darkest));
      control.title = shares[each].toFixed(3);
      control.setAttribute("aria-pressed", each === chosen);
      control.tabIndex = each === chosen ? 0 : -1;
    });
    const rows = words.map((word, each) => ({ label: word.text, score: shares[each] }));
    fill(
      ranking,
      el("h2", {}, "Where “", el("bdi", {}, words[chosen].text), "” looks"),
      bars(rows.sort((left, right) => right.score - left.score).slice(0, BARS_SHOWN)),
    );
  }

  function step(event) {
    const next = chosen + STEPS[event.key];
    if (!buttons[next] || event.altKey || event.metaKey) return;
    event.preventDefault();
    choose(next);
    buttons[next].focus();
  }

  const hint = note("Click a word, or move with the arrow keys. The stronger the colour, the more it looks there.");
  return { element: el("section", { class: "card stack" }, row, hint, ranking), show };
}
