// Turns attention between tokens into attention between words.

const LETTER_FIRST = /^[\p{L}\p{N}\p{M}]/u;
const LETTER_LAST = /[\p{L}\p{N}\p{M}]$/u;

/** Joins the tokens' pieces. Gives `{text, special, positions}` for each word, where `positions` are its tokens'. */
export function wordsOf(pieces) {
  const words = [];
  let opening = []; // tokens that hold only a space or part of a character, and so belong to what follows
  const add = (text, special, positions) => words.push({ text, special, positions });
  pieces.forEach(({ text, special }, position) => {
    if (!special && text.trim() === "") return opening.push(position);
    const last = words.at(-1);
    const spaced = opening.some((each) => pieces[each].text !== "");
    if (!special && !spaced && last && LETTER_LAST.test(last.text) && LETTER_FIRST.test(text)) {
      last.text += text;
      last.positions.push(...opening, position);
    } else {
      add(text.trim(), special, [...opening, position]);
    }
    opening = [];
  });
  if (opening.length > 0) add("␣", false, opening);
  return words;
}

/** How much `source` looks at each word: the mean over its own tokens, of the sum over the other's. */
export function attentionFrom(source, words, weights) {
  return words.map((word) => {
    const between = source.positions.flatMap((from) => word.positions.map((to) => weights[from][to]));
    return between.reduce((sum, weight) => sum + weight, 0) / source.positions.length;
  });
}
