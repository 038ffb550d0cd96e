// Calls to the server. Paths are relative, so the console also works under a proxy's prefix.

import { authorization } from "./key.js";

export class ApiError extends Error {
  constructor(message, status, code) {
    super(message);
    this.status = status;
    this.code = code;
  }

  /** From a body in either of the server's envelopes, or from a proxy's, which may be anything. */
  static from(body, status) {
    const message = body?.error?.message ?? body?.error;
    if (typeof message !== "string") return new ApiError(`The server answered with status ${status}.`, status);
    return new ApiError(message, status, body.error.code ?? body.code);
  }
}

const UNREACHABLE = "The server cannot be reached. Check that it is running.";
export const BROKEN = "The connection broke before the answer ended.";

/** Gives the response if it is a success, and otherwise throws an `ApiError`. */
export async function send(path, { method = "GET", body, headers, signal } = {}) {
  let response;
  try {
    response = await fetch(path, {
      method,
      signal,
      headers: { ...authorization(), ...(body && { "Content-Type": "application/json" }), ...headers },
      body: body && JSON.stringify(body),
      cache: "no-store",
    });
  } catch (error) {
    throw signal?.aborted ? error : new ApiError(UNREACHABLE);
  }
  if (!response.ok) throw ApiError.from(await response.json().catch(() => null), response.status);
  return response;
}

/** The headers that have a change refused unless the adapter is at `revision`. 0 is no adapter. */
export function ifMatch(revision) {
  return { "If-Match": `"${revision}"` };
}

export async function get(path) {
  return (await send(path)).json();
}

export async function getEveryPage(path, parameters) {
  const items = [];
  const query = new URLSearchParams({ ...parameters, page_size: 1000 });
  for (;;) {
    const page = await get(`${path}?${query}`);
    items.push(...page.items);
    if (!page.next_page_token) return items;
    query.set("page_token", page.next_page_token);
  }
}

/** The bases' names, from the one route that gives them whatever the key's scopes. It does so with a 503 too. */
export async function getBases() {
  const response = await fetch("readyz", { cache: "no-store" }).catch(() => {
    throw new ApiError(UNREACHABLE);
  });
  const body = await response.json().catch(() => null);
  if (!body?.bases) throw ApiError.from(body, response.status);
  return Object.keys(body.bases);
}

/** Yields the JSON of each server-sent event. */
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { done, value } = await reader.read().catch((error) => {
      throw error.name === "AbortError" ? error : new ApiError(BROKEN);
    });
    if (done) return;
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) {
      if (!line.startsWith("data:") || line === "data: [DONE]") continue;
      const event = JSON.parse(line.slice("data:".length));
      if (event.error) throw ApiError.from(event);
      yield event;
    }
  }
}

/** Posts a form and gives `{status, body}`. `fetch` cannot report how much has been sent. */
export function postForm(path, parts, headers, onProgress) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open("POST", path);
    request.responseType = "json";
    for (const header of Object.entries({ ...authorization(), ...headers })) request.setRequestHeader(...header);
    request.upload.onprogress = (event) => onProgress(event.loaded / event.total);
    request.onerror = () =>
      reject(new ApiError("The upload broke off. Check that the server is running, and choose the files again."));
    request.onload = () => {
      if (request.status < 300) resolve({ status: request.status, body: request.response });
      else reject(ApiError.from(request.response, request.status));
    };
    request.send(parts);
  });
}
