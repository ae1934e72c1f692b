// All that the journal says of one span. A step's request comes from the server, which rebuilds it as it was sent.

import { byId, h, put } from "./dom.js";
import { brief, cost, count, duration, json } from "./format.js";
import { action, block, chip, fold, icon, labelled, tone } from "./parts.js";

const SETTLE = 120; // Milliseconds, so that a held arrow key does not ask for every request that it passes.
const PAGE = 40; // Messages.
const INPUTS = { call: "Arguments", run: "Goal", agent: "Task", question: "Prompt" };

export class Details {
  #lab;
  #close;
  #span;
  #shown;
  #request;

  constructor(lab, close) {
    this.#lab = lab;
    this.#close = close;
    byId("details").onkeydown = (event) => event.key === "Escape" && close();
  }

  draw(span) {
    const { session } = this.#lab;
    const panel = byId("details");
    panel.hidden = !span;
    const state = span && session.spans.state(span);
    if (span === this.#span && state === this.#shown) return;
    if (span !== this.#span) this.#request = span?.kind === "request" && this.#load(span);
    this.#span = span;
    this.#shown = state;
    if (!span) return;
    const why = "Starts a new session with all that came before this";
    const fork = h(
      "button",
      { title: why, onclick: action(() => session.fork(span.seq - 1)) },
      icon("fork"),
      "Fork from here",
    );
    const close = h("button.ghost", { "aria-label": "Close the details", onclick: this.#close }, icon("close"));
    put(
      panel,
      h("div.row", null, h("h2", null, span.name), span.kind !== "note" && chip(state, state), fork, close),
      h("div.content", { tabindex: 0 }, facts(span, session.spans), this.#request, content(span)),
    );
  }

  #load(span) {
    const element = h("div", null, h("p.note", null, "Loading the request…"));
    const load = () =>
      this.#lab.session.request(span.seq).then(requestView, (error) => h("p.problem", null, error.message));
    setTimeout(async () => span === this.#span && put(element, await load()), SETTLE);
    return element;
  }
}

function facts(span, spans) {
  const { usage, answer } = span;
  const used = usage.input + usage.output > 0;
  const known = {
    Model: span.model,
    Time: span.outcome && span.kind !== "note" && duration(span.waited ?? spans.length(span)),
    Tokens: used && `${count(usage.input)} in, ${count(usage.output)} out`,
    Cost: used && cost(usage),
    Effect: span.effect,
    Policy: span.verdict && `${span.verdict} (${span.rule})`,
    "Answered by": answer?.actor,
    "Switched off": span.without?.join(", "),
    Path: span.path,
  };
  const given = Object.entries(known).filter(([, value]) => value);
  return h(
    "dl.facts",
    null,
    given.map(([name, value]) => h("div", null, h("dt", null, name), h("dd", null, value))),
  );
}

function content({ kind, input, output, outcome, reply }) {
  const replyParts = reply && message(reply);
  return [
    input != null && labelled(INPUTS[kind] ?? "About", block(input)),
    replyParts?.length > 0 && labelled("Reply", replyParts),
    output != null && labelled(tone(outcome) === "good" ? "Result" : "Reason", block(output)),
  ];
}

function message({ text, reasoning, tool_calls: calls = [], files = [] }) {
  const called = calls.map((call) => block(`${call.name} ${json(call.arguments ?? {})}`));
  return [
    reasoning && labelled("Thinking", block(reasoning)),
    text && block(text),
    ...called,
    ...files.map((file) => chip(file.name)),
  ].filter(Boolean);
}

function requestView(request) {
  const { instructions, tools, output, messages } = request;
  const part = (name, about, build) => fold(h("span.line", null, h("b", null, name), h("small", null, about)), build);
  const names = (items) => brief(items.map((item) => item.name).join(", "));
  const turn = (one) =>
    part(one.name ?? one.role, brief(one.text ?? "") || `→ ${names(one.tool_calls ?? [])}`, () => message(one));
  const latest = (stop) => {
    const start = Math.max(0, stop - PAGE);
    const more = h("button.link", { onclick: () => more.replaceWith(...latest(start)) }, `Show earlier (${start})`);
    return [...(start ? [more] : []), ...messages.slice(start, stop).map(turn)];
  };
  const parts = [
    instructions && part("instructions", brief(instructions), () => block(instructions)),
    tools.length > 0 && part("tools", names(tools), () => block(tools)),
    output && part("output", "The schema of the answer", () => block(output)),
    latest(messages.length),
    part("JSON", "All of this request", () => block(request)),
  ];
  return labelled("Request", h("div.card.stack", null, parts));
}
