// Turns attention between tokens into attention between words.

const SPECIAL = /^(\[[A-Z]+\]|<[^<>\s]+>)$/;
const BYTE = /^<0x[0-9A-F]{2}>$/;
const OPENING_SPACE = /^[Ġ▁ ]/; // how byte-level and SentencePiece vocabularies begin a word
const CONTINUATION = /^##(?=.)/; // how WordPiece goes on with one
const LETTER_FIRST = /^[\p{L}\p{N}\p{M}]/u;
const LETTER_LAST = /(^|[\p{L}\p{N}\p{M}])$/u;

/** Gives `{text, special, positions}` for each word, where `positions` are its tokens'. */
export function wordsOf(tokens) {
  const marksSpaces = tokens.some((token) => OPENING_SPACE.test(token));
  const words = [];
  tokens.forEach((token, position) => {
    const last = words.at(-1);
    const special = SPECIAL.test(token) && !BYTE.test(token);
    const text = token.replace(marksSpaces ? OPENING_SPACE : CONTINUATION, "");
    const continues = marksSpaces
      ? text === token && (last?.text === "" || (LETTER_FIRST.test(text) && LETTER_LAST.test(last?.text)))
      : text !== token;
    if (continues && last && !last.special && !special) {
      last.text += text;
      last.positions.push(position);
    } else {
      words.push({ text, special, positions: [position] });
    }
  });
  return words;
}

/** How much `source` looks at each word: the mean over its tokens, of the sum over theirs. So it sums to 1. */
export function attentionFrom(source, words, weights) {
  const sum = (values) => values.reduce((total, value) => total + value, 0);
  return words.map(
    (word) => sum(source.positions.flatMap((from) => word.positions.map((to) => weights[from][to]))) / source.positions.length,
  );
}
