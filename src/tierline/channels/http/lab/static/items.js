// How each item of a chat is drawn. A view is made once, and then only brought up to date.

import { linkTo } from "./address.js";
import { h, put, setText } from "./dom.js";
import { brief, duration, gist } from "./format.js";
import { Prose } from "./markdown.js";
import { block, chip, fold, labelled, mark, tone } from "./parts.js";

/** Returns the item's `element` and, if it can change, a function to `update` it. */
export const itemView = (item) => ({ user, reply, call, note })[item.kind](item);

function user({ text, files }) {
  return {
    element: h(
      "div.user.verbatim",
      null,
      h("span.unseen", null, "You: "),
      text,
      files.map((name) => chip(name)),
    ),
  };
}

function note({ text, state, session }) {
  const link = session && h("a", { href: linkTo(session) }, session);
  return {
    element: h("p.note", { "data-tone": state && tone(state) }, state && mark(state), h("span", null, text, link)),
  };
}

function reply(item) {
  const prose = new Prose();
  const thought = h("p.verbatim");
  const label = h("span");
  const thinking = fold(label, () => thought);
  const element = h("div.reply", null, thinking, prose.element);
  let wasThinking = false;
  const update = () => {
    const isThinking = Boolean(item.streaming && item.reasoning && !item.text);
    if (isThinking !== wasThinking) thinking.open = isThinking;
    wasThinking = isThinking;
    thinking.hidden = !item.reasoning;
    element.hidden = !item.reasoning && !item.text.trim();
    setText(label, isThinking ? "Thinking…" : "Thinking");
    setText(thought, item.reasoning);
    prose.show(isJson(item) ? `~~~\n${item.text}\n~~~` : item.text);
  };
  return { element, update };
}

/** A typed answer is JSON, whose stars and underscores are no markup. */
function isJson({ text, streaming }) {
  try {
    return !streaming && /^\s*[[{]/.test(text) && Boolean(JSON.parse(text));
  } catch {
    return false;
  }
}

function call(item) {
  const line = h("span.line");
  const element = fold(line, () => [
    labelled("Arguments", block(item.arguments)),
    item.finished && labelled(item.status === "ok" ? "Result" : item.status, block(item.value)),
  ]);
  element.classList.add("call");
  const update = (state) => {
    const detail = !item.finished && item.progress ? brief(item.progress) : gist(item.arguments);
    put(
      line,
      mark(state),
      item.subagent && chip(item.subagent),
      h("code", null, item.tool),
      item.is_background && !item.finished && chip("pending", "waiting"),
      item.undoes && chip("undo"),
      h("small", null, detail),
      item.seconds != null && h("small.time", null, duration(item.seconds * 1000)),
    );
    element.refill();
  };
  return { element, update };
}
