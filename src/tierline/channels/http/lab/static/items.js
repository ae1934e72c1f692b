// How each item of a chat is drawn. A view is made once, and then only brought up to date.

import { linkTo } from "./address.js";
import { h, put, say } from "./dom.js";
import { brief, duration } from "./format.js";
import { Prose } from "./markdown.js";
import { block, chip, fold, labelled, mark, tone } from "./parts.js";

/** Returns the item's `element` and, if it can change, a function to `update` it. */
export const itemView = (item, spans) => ({ user, reply, call, note })[item.kind](item, spans);

function user({ text, files = [] }) {
  return {
    element: h(
      "div.user.verbatim",
      null,
      h("span.unseen", null, "You: "),
      text,
      files.map((file) => chip(file.name)),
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
  const [prose, thought, label] = [new Prose(), h("p.verbatim"), h("span")];
  const thinking = fold(label, () => thought);
  const element = h("div.reply", null, thinking, prose.element);
  let wasThinking = false;
  const update = () => {
    const isThinking = Boolean(item.draft && item.reasoning && !item.text);
    if (isThinking !== wasThinking) thinking.open = wasThinking = isThinking;
    [thinking.hidden, element.hidden] = [!item.reasoning, !item.reasoning && !item.text.trim()];
    say(label, isThinking ? "Thinking…" : "Thinking");
    say(thought, item.reasoning);
    prose.show(isJson(item) ? `~~~\n${item.text}\n~~~` : item.text);
  };
  return { element, update };
}

/** A typed answer is JSON, whose stars and underscores are no markup. */
function isJson({ text, draft }) {
  try {
    return !draft && /^\s*[[{]/.test(text) && Boolean(JSON.parse(text));
  } catch {
    return false;
  }
}

function call(item, spans) {
  const { span } = item;
  const line = h("span.line");
  const element = fold(line, () => [
    labelled("Arguments", block(span.input)),
    span.output !== undefined && labelled(span.outcome === "ok" ? "Result" : span.outcome, block(span.output)),
  ]);
  element.classList.add("call");
  let caller = span.parent;
  while (caller && caller.kind !== "agent") caller = caller.parent;
  const update = () => {
    const detail = !span.outcome && item.progress ? brief(item.progress) : span.detail;
    const time = span.outcome && h("small.time", null, duration(spans.length(span)));
    put(
      line,
      mark(spans.state(span)),
      caller && chip(caller.name),
      h("code", null, span.name),
      h("small", null, detail),
      time,
    );
    element.refill();
  };
  return { element, update };
}
