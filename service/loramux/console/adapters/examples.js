// Reads a gate's examples from a JSON or JSON Lines file.

// The server's limit is on the examples without their spacing, so this only keeps the tab from stalling.
const MAX_FILE_BYTES = 32 << 20;

/** Gives a list of `{inputs, expected}`, or throws an error that says what is wrong. */
export async function readExamples(file) {
  if (!/\.(json|jsonl|ndjson)$/i.test(file.name)) {
    throw new Error(`\`${file.name}\` is not JSON or JSON Lines. Attach it with the command below.`);
  }
  if (file.size > MAX_FILE_BYTES) throw new Error(`\`${file.name}\` is too large. A gate holds at most 4 MiB.`);
  const rows = parse(decode(new Uint8Array(await file.arrayBuffer())));
  if (rows.length === 0) throw new Error(`\`${file.name}\` has no examples.`);
  return rows.map((row, index) => {
    const lacking = ["inputs", "expected"].find((name) => row?.[name] == null);
    if (lacking) throw new Error(`Example ${index + 1} has no \`${lacking}\`. For other names, use the command.`);
    return { inputs: row.inputs, expected: row.expected };
  });
}

function decode(bytes) {
  const encoding = { "255,254": "utf-16le", "254,255": "utf-16be" }[bytes.subarray(0, 2).join()] ?? "utf-8";
  try {
    return new TextDecoder(encoding, { fatal: true }).decode(bytes);
  } catch {
    throw new Error("The file is not valid Unicode. Save it as UTF-8.");
  }
}

function parse(text) {
  try {
    const whole = JSON.parse(text);
    return [whole?.examples ?? whole].flat(); // a list, a saved gate, or JSON Lines of one line
  } catch (error) {
    if (text.trimStart().startsWith("[")) throw new Error(`The file is not JSON: ${error.message}`);
  }
  return text.split(/\r\n?|\n/).flatMap((line, index) => {
    try {
      return line.trim() ? [JSON.parse(line)] : [];
    } catch (error) {
      throw new Error(`Line ${index + 1} is not JSON: ${error.message}`);
    }
  });
}
