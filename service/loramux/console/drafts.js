// What the caller has typed and chosen. It outlasts a reload, but not the tab or the key.

const ITEM = "loramux-drafts";
let drafts = {};

try {
  drafts = JSON.parse(sessionStorage.getItem(ITEM)) ?? {};
} catch {
  // The browser blocks storage, so drafts last until the page is loaded again.
}

export function draftOf(name) {
  return drafts[name] ?? {};
}

export function saveDraft(name, draft) {
  drafts[name] = draft;
  store();
}

export function forgetDrafts() {
  drafts = {};
  store();
}

function store() {
  try {
    sessionStorage.removeItem(ITEM); // first, so that a draft too large to keep leaves no older one
    if (Object.keys(drafts).length > 0) sessionStorage.setItem(ITEM, JSON.stringify(drafts));
  } catch {
    // As above.
  }
}
