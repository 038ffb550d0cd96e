// Reads tokens as a vocabulary spells them, and gives the text that each stands for.

const SPECIAL = /^(\[[A-Z]+\]|<[^<>\s]+>)$/;
const BYTE = /^<0x([0-9A-F]{2})>$/;
const encoder = new TextEncoder();

// A byte-level vocabulary spells a printable byte as itself, and the others as U+0100 onwards, in order.
const BYTE_OF = new Map();
for (let byte = 0, standIn = 0x100; byte < 256; byte++) {
  const printable = (byte > 32 && byte < 127) || (byte > 160 && byte !== 173);
  BYTE_OF.set(String.fromCodePoint(printable ? byte : standIn++), byte);
}

function byteLevel(token) {
  return Uint8Array.from(Array.from(token).flatMap((each) => BYTE_OF.get(each) ?? [...encoder.encode(each)]));
}

function sentencePiece(token) {
  const byte = BYTE.exec(token);
  return byte ? Uint8Array.of(parseInt(byte[1], 16)) : encoder.encode(token.replaceAll("▁", " "));
}

function wordPiece(token) {
  return encoder.encode(/^##./.test(token) ? token.slice(2) : ` ${token}`);
}

/** A token that ends inside a character gives only what it completes, and the next one gives the rest. */
function read(tokens, bytesOf) {
  const decoder = new TextDecoder();
  return tokens.map((token) => {
    const special = SPECIAL.test(token) && !BYTE.test(token);
    return { special, text: special ? token : decoder.decode(bytesOf(token), { stream: true }) };
  });
}

/** Gives `{text, special}` for each token of `source`. A word's first token starts with a space. */
export function piecesOf(tokens, source) {
  if (tokens.some((token) => token.startsWith("▁"))) return read(tokens, sentencePiece);
  const pieces = read(tokens, byteLevel);
  // A text without spaces has no Ġ to give the vocabulary away, but its bytes still spell it.
  const spelled = pieces.map((piece) => (piece.special ? "" : piece.text)).join("");
  return spelled === source || tokens.some((token) => token.startsWith("Ġ")) ? pieces : read(tokens, wordPiece);
}
