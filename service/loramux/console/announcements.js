// Results that outlast the view that asked for them. They are shown above every view.

import { el, fill } from "./dom.js";
import { button } from "./widgets.js";

const tray = document.querySelector(".announcements");

/** Shows `content` until it is dismissed. */
export function announce(...content) {
  const item = el("div", { class: "card" }, el("div", { class: "stack" }, content));
  item.append(button("Dismiss", () => item.remove()));
  tray.append(item);
  item.scrollIntoView({ block: "nearest" });
  return item;
}

/** Goes to `place`, and shows `content` for as long as the caller stays there. */
export function leaveFor(place, content) {
  const item = announce(content);
  if (location.hash === place) return;
  const onNextMove = (listener) => addEventListener("hashchange", listener, { once: true });
  onNextMove(() => onNextMove(() => item.remove()));
  location.assign(place);
}

export function forgetAnnouncements() {
  fill(tray);
}
