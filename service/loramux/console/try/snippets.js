// Writes a request as code. The key is read from LORAMUX_KEY, so that a snippet is safe to share.

import { hasKey } from "../key.js";

/** Inside single quotes a shell reads nothing, so only the quote itself needs care. */
function shellQuoted(text) {
  return `'${text.replaceAll("'", "'\\''")}'`;
}

function command(...lines) {
  return lines.filter(Boolean).join(" \\\n  ");
}

/** As JSON, on one line with spaces. `spell` writes what is neither a list nor an object. */
function literal(value, spell = JSON.stringify) {
  if (Array.isArray(value)) return `[${value.map((item) => literal(item, spell)).join(", ")}]`;
  if (value === null || typeof value !== "object") return spell(value);
  const given = Object.entries(value).filter(([, item]) => item !== undefined);
  return `{${given.map(([name, item]) => `${JSON.stringify(name)}: ${literal(item, spell)}`).join(", ")}}`;
}

/** Python reads JSON's strings and numbers as they are. */
function spellInPython(value) {
  if (value === null) return "None";
  if (typeof value === "boolean") return value ? "True" : "False";
  return JSON.stringify(value);
}

function urlOf(request) {
  const url = new URL(request.path, location.href);
  return url.origin + url.pathname;
}

function curl(request) {
  return command(
    `curl ${request.stream ? "-N " : ""}${shellQuoted(urlOf(request))}`,
    hasKey() && '-H "Authorization: Bearer $LORAMUX_KEY"',
    "-H 'Content-Type: application/json'",
    `-d ${shellQuoted(literal(request.body))}`,
  );
}

function python(request) {
  const imports = [request.stream && "import json", hasKey() && "import os"].filter(Boolean);
  const head = [
    ...imports,
    ...(imports.length ? [""] : []),
    "import httpx",
    "",
    `url = ${JSON.stringify(urlOf(request))}`,
    ...(hasKey() ? [`headers = {"Authorization": "Bearer " + os.environ["LORAMUX_KEY"]}`] : []),
    `body = ${literal(request.body, spellInPython)}`,
  ];
  const parameters = `url, ${hasKey() ? "headers=headers, " : ""}json=body, timeout=60`;
  const whole = () => [
    `response = httpx.post(${parameters})`,
    "if response.is_error:",
    "    raise SystemExit(response.text)",
    "print(response.json())",
  ];
  const streamed = () => [
    `with httpx.stream("POST", ${parameters}) as response:`,
    "    if response.is_error:",
    "        raise SystemExit(response.read().decode())",
    "    for line in response.iter_lines():",
    '        if line.startswith("data: {"):',
    '            event = json.loads(line.removeprefix("data: "))',
    '            if "error" in event:',
    '                raise SystemExit(event["error"])',
    `            print(${request.stream.python}, end="", flush=True)`,
  ];
  return [...head, ...(request.stream ? streamed() : whole())].join("\n");
}

function grpcurl(request, server) {
  return command(
    server.grpc_tls ? "grpcurl" : "grpcurl -plaintext",
    hasKey() && '-H "authorization: Bearer $LORAMUX_KEY"',
    `-d ${shellQuoted(literal(request.message))}`,
    `${shellQuoted(`${location.hostname}:${server.grpc_port}`)} loramux.v1.InferenceService/${request.rpc}`,
  );
}

/** Each takes `{path, body, rpc, message, stream}` and the server's description. */
export const WRITERS = { curl, Python: python, grpcurl };
