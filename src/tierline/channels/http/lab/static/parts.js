// The small pieces that every view shares, so that one thing looks and reads the same everywhere.

import { byId, h, put, svg } from "./dom.js";
import { asText } from "./format.js";

const CLIP = 4000; // Characters of a value that are shown until more are asked for.
const RING = "M8 2.25a5.75 5.75 0 1 0 0 11.5a5.75 5.75 0 1 0 0-11.5";
const ICONS = {
  agent: "M8 2.5a2.5 2.5 0 1 0 0 5a2.5 2.5 0 1 0 0-5M3 13.5c.5-2.4 2.4-3.5 5-3.5s4.5 1.1 5 3.5",
  call: "M3 4.5l3.5 3.5L3 11.5M8.5 11.5H13",
  chevron: "M6 4l4 4l-4 4",
  close: "M4 4l8 8M12 4l-8 8",
  fork: "M4.5 2.5v11M4.5 10c0-3 7-1.5 7-6.5M9.5 5l2-2l2 2",
  idle: RING,
  inbox: "M2 9l1.8-5.5h8.4L14 9v3.5H2zM2 9h3.5l.8 1.5h3.4l.8-1.5H14",
  menu: "M2.5 4h11M2.5 8h11M2.5 12h11",
  note: `${RING}M8 7.5v3M8 5.4v.1`,
  plus: "M8 3v10M3 8h10",
  question: "M2.5 3h11v8h-6l-3 2.5V11h-2z",
  request: "M8 2c.5 3.5 2.5 5.5 6 6c-3.5.5-5.5 2.5-6 6c-.5-3.5-2.5-5.5-6-6c3.5-.5 5.5-2.5 6-6z",
  run: "M5 3l8 5l-8 5z",
  send: "M8 13V3M3.5 7.5L8 3l4.5 4.5",
  sleep: `${RING}M8 5v3l2 1.5`,
  signal: "M9 2L4 9h4l-1 5l5-7H8z",
  step: "M8 2.5L13.5 8L8 13.5L2.5 8z",
  stop: "M4.5 4.5h7v7h-7z",
  theme: `${RING}M8 2.25v11.5M8 5.5l2.5-2.5M8 9l4.6-4.4M8 12.5l5.5-5.3`,
  leave: "M6.5 3H3v10h3.5M7 8h7M11.5 5.5L14 8l-2.5 2.5",
  good: "M3.5 8.5l3 3l6-7",
  bad: "M4.5 4.5l7 7M11.5 4.5l-7 7",
  wait: "M6 4v8M10 4v8",
  busy: "M8 2.5a5.5 5.5 0 1 1-5.5 5.5",
  off: `${RING}M4 12l8-8`,
};
const TONES = {
  good: ["ok", "completed", "replied", "done", "allow"],
  bad: ["error", "failed", "unknown", "denied", "deny"],
  wait: ["waiting", "limit", "interrupted", "ask", "reconnecting"],
  busy: ["running", "doing"],
  off: ["cancelled", "timed out"],
};

export const tone = (state) => Object.keys(TONES).find((name) => TONES[name].includes(state)) ?? "idle";

export function icon(name) {
  return svg(`svg.icon.is-${name}`, { viewBox: "0 0 16 16", "aria-hidden": "true" }, svg("path", { d: ICONS[name] }));
}

/** A state as a shape, a colour and a word, since no one of them reaches every reader. */
export function mark(state) {
  return h(
    "span.mark",
    { "data-tone": tone(state), role: "img", "aria-label": state, title: state },
    icon(tone(state)),
  );
}

export const chip = (text, state) => h("span.chip", { "data-tone": state && tone(state) }, text);

export function block(value) {
  const text = asText(value);
  const pre = h("pre.block", null, text.slice(0, CLIP) || "(empty)");
  if (text.length <= CLIP) return pre;
  const more = h("button.link", { type: "button" }, `Show all ${text.length.toLocaleString("en")} characters`);
  more.onclick = () => {
    const whole = pre.textContent.length === CLIP;
    pre.textContent = whole ? text : text.slice(0, CLIP);
    more.textContent = whole ? "Show less" : "Show all";
  };
  return h("div", null, pre, more);
}

export const labelled = (label, ...content) => h("div.labelled", null, h("div.label", null, label), content);

/** A disclosure whose content is built only while it is open. `refill` builds it again. */
export function fold(summary, content) {
  const body = h("div.fold-body");
  const element = h("details.fold", null, h("summary", null, summary, icon("chevron")), body);
  element.refill = () => put(body, element.open && content());
  element.addEventListener("toggle", element.refill);
  return element;
}

export function empty(name, title, text) {
  return h("div.empty", null, icon(name), h("p.empty-title", null, title), h("p", null, text));
}

export function showError(error) {
  const close = h("button.ghost", { "aria-label": "Dismiss", onclick: () => put(byId("alerts")) }, icon("close"));
  put(byId("alerts"), h("div.toast", null, h("span", null, error.message), close));
}

/** A handler that ignores a second click while it works, and shows its failure. */
export function action(work, failed = showError) {
  let working = false;
  return async (event) => {
    event?.preventDefault();
    if (working) return;
    working = true;
    try {
      put(byId("alerts"));
      await work(event);
    } catch (error) {
      failed(error);
    } finally {
      working = false;
    }
  };
}
