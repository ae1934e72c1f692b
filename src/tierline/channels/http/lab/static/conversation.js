// A journal as a chat. Streamed text is only a draft: the stored reply always takes its place.

import { asText } from "./format.js";

const OWN_TURN = /^run\d+\/turn\d+$/; // Not a subagent's, and not a summary's.
const ENDINGS = { failed: "The run failed.", limit: "The run met a limit.", cancelled: "The run was stopped." };

export class Conversation {
  items = []; // Each has a `version`, which rises when it has to be drawn again.
  questions = new Map(); // The open ones.
  todos = [];
  #spans;
  #drafts = new Map();
  #calls = new Map();
  #answered = new Set();
  #answer = null;
  #paused = ""; // The text of a reply that the provider has yet to finish.

  constructor(spans) {
    this.#spans = spans;
  }

  add(event) {
    if (OWN_TURN.test(event.path)) this.#addReply(event);
    switch (event.type) {
      case "input.received":
        if (!event.nudge && !event.path.includes("/")) this.#push("user", { text: event.text, files: event.files });
        return;
      case "run.started":
        if (!event.without?.length || this.#spans.run.children.length) return;
        return this.#note(`Switched off for this run: ${event.without.join(", ")}`);
      case "run.finished":
        return this.#finish(event);
      case "session.forked":
        this.#dropDrafts();
        return this.#push("note", { text: "Forked from ", session: event.parent });
      case "context.handed":
        return this.#note(`Handed over to ${event.agent}.`);
      case "warning":
        return this.#note(event.text, "limit");
      case "tool.requested":
        return this.#calls.set(event.path, this.#push("call", { span: this.#spans.at(event.path) }));
      case "tool.progress":
        return this.#change(this.#calls.get(event.path), { progress: event.text });
      case "question.asked":
        return this.questions.set(event.id, event);
      case "question.answered":
        this.#change(this.#calls.get(event.path), {});
        this.#note(verdict(this.questions.get(event.id), event));
        return this.questions.delete(event.id);
      case "value.recorded":
        if (event.name === "todos" && Array.isArray(event.value)) this.todos = event.value;
    }
  }

  #dropDrafts() {
    for (const draft of this.#drafts.values()) this.#change(draft, { text: "", reasoning: "" });
  }

  #addReply(event) {
    if (this.#answered.has(event.path)) return; // A live event may come after the stored one.
    const draft = () => this.#drafts.get(event.path) ?? this.#begin(event.path);
    switch (event.type) {
      case "text.delta":
        return this.#change(draft(), { text: draft().text + event.text });
      case "reasoning.delta":
        return this.#change(draft(), { reasoning: draft().reasoning + event.text });
      case "text.reset":
        return this.#change(draft(), { text: "" });
      case "model.started": // The attempt before it failed, or its process died.
        return this.#change(this.#drafts.get(event.path), { text: "", reasoning: "" });
      case "model.finished":
        if (event.error) return;
        return this.#settle(event.path, draft(), event.reply);
      case "strategy.finished":
        return this.#settle(event.path, draft(), { text: asText(event.output) });
    }
  }

  #begin(path) {
    this.#drafts.set(path, this.#push("reply", { text: "", reasoning: "", draft: true }));
    return this.#drafts.get(path);
  }

  #settle(path, draft, { text = "", reasoning = "", stop, server_tool_calls = [], citations = [] }) {
    this.#change(draft, { text, reasoning, draft: false });
    this.#drafts.delete(path);
    this.#answered.add(path);
    this.#answer = this.#paused + text;
    this.#paused = stop === "pause" ? this.#answer : "";
    for (const call of server_tool_calls) this.#note(`The provider ran ${call.name} ${asText(call.arguments ?? {})}`);
    const sources = new Set(citations.map(({ title = "", url = "" }) => `${title} ${url}`.trim()));
    for (const source of sources) this.#note(`Source: ${source}`);
  }

  #finish({ status, output, error, wake_at }) {
    this.#dropDrafts();
    if (status in ENDINGS) this.#note(error ?? ENDINGS[status], status);
    if (wake_at) this.#note(`Asleep until ${new Date(wake_at).toLocaleString()}.`);
    // A plugin may have put another answer in the model's place.
    if (status === "completed" && typeof output === "string" && output.trim() !== this.#answer?.trim()) {
      this.#push("reply", { text: output, reasoning: "" });
    }
  }

  #note(text, state) {
    this.#push("note", { text, state });
  }

  #push(kind, fields) {
    this.items.push({ kind, version: 0, ...fields });
    return this.items.at(-1);
  }

  #change(item, fields) {
    if (item) Object.assign(item, fields, { version: item.version + 1 });
  }
}

function verdict(question, { actor, approve, withdrawn, reason, value, arguments: edited }) {
  const why = reason ? `: ${reason}` : ".";
  if (withdrawn) return `The question was withdrawn${why}`;
  if (question.kind === "input") {
    return `${question.prompt} ${actor} ${approve ? `answered: ${asText(value)}` : `declined${why}`}`;
  }
  const subject = question.cause === "tool" ? `“${question.prompt}”` : question.tool;
  return `${actor} ${approve ? "approved" : "denied"} ${subject}${edited ? " with other arguments" : ""}${why}`;
}
