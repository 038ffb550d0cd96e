// The caller's key. It lasts as long as the tab, and goes nowhere but the Authorization header.

import { forgetDrafts } from "./drafts.js";

const ITEM = "loramux-key";
let key = "";

try {
  key = sessionStorage.getItem(ITEM) ?? "";
} catch {
  // The browser blocks storage, so the key lasts until the page is loaded again.
}

export function hasKey() {
  return key !== "";
}

export function setKey(secret) {
  if (secret !== key) forgetDrafts();
  key = secret;
  try {
    if (key) sessionStorage.setItem(ITEM, key);
    else sessionStorage.removeItem(ITEM);
  } catch {
    // As above.
  }
}

export function authorization() {
  return key ? { Authorization: `Bearer ${key}` } : {};
}
