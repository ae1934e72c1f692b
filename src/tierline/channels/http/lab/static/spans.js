// A journal as a tree of spans. A path is one span however often its run is resumed, and an event costs only its depth.

import { brief, gist } from "./format.js";

const parentOf = (path) => path.slice(0, Math.max(0, path.lastIndexOf("/")));
const keyOf = (path) =>
  path
    .slice(path.lastIndexOf("/") + 1)
    .replaceAll("%2F", "/")
    .replaceAll("%25", "%");
const undoList = (items) => items.map((item) => `${item.tool} ${gist(item.arguments)}: ${item.status}`).join(";\n");
const noUsage = () => ({ input: 0, output: 0, usd: 0, unpriced: false });

export class Spans {
  root = { children: [], depth: 0, usage: noUsage() };
  run = null; // The latest.
  requests = 0;
  calls = 0;
  working = false;
  // The clock stands still between the attempts of a run, or one wait for a person would flatten every bar.
  clock = 0;
  #at = 0;
  #paths = new Map();
  #open = new Set();
  #attempts = new Map();
  #questions = new Map();
  #goal = null;

  get now() {
    return this.clock + (this.working ? Math.max(0, Date.now() - this.#at) : 0);
  }

  at(path) {
    return this.#paths.get(path);
  }

  length(span) {
    return (span.end ?? this.now) - span.start;
  }

  state(span) {
    if (span.outcome) return span.outcome;
    if (span.asking > 0 || span.kind === "signal") return "waiting";
    return this.working ? "running" : (this.run.outcome ?? "interrupted");
  }

  add(event) {
    const at = Date.parse(event.at);
    if (this.working && !["run.started", "session.forked"].includes(event.type))
      this.clock += Math.max(0, at - this.#at);
    this.#at = at;
    this.#addFrame(event);
    this.#addExchange(event);
    this.#addWork(event);
    this.#addWaitOrUndo(event);
  }

  #addFrame(event) {
    switch (event.type) {
      case "session.forked":
        return this.#pause("interrupted");
      case "input.received":
        if (event.nudge) return this.#note(event, "Nudge", event.text);
        if (event.path.includes("/")) return this.#span(event, "agent", keyOf(event.path), { input: event.text });
        return this.run && !this.run.ended ? this.#note(event, "Message", event.text) : (this.#goal ??= event);
      case "run.started":
        return this.#start(event);
      case "run.finished":
        return this.#finish(event);
      case "context.compacted":
        return this.#note(event, "Compacted", `${event.stop - event.start} messages, by ${event.how}`);
      case "context.tainted":
        return this.#note(event, "Untrusted text", event.source);
      case "context.handed":
        return this.#note(event, "Handed over", event.agent);
    }
  }

  #start(event) {
    this.#pause("interrupted");
    if (!this.at(event.path)) {
      this.#drop();
      if (this.run?.outcome === "waiting") this.run.outcome = "replied"; // This one takes over its background calls.
    }
    const input = event.undoes ? `Undo run ${event.undoes}` : this.#goal?.text;
    const first = { input, seq: this.#goal?.seq ?? event.seq, without: event.without };
    this.run = Object.assign(this.#span(event, "run", `Run ${event.run}`, first), { outcome: null, end: null });
    this.run.ended = false;
    this.working = true;
    this.#goal = null;
  }

  #finish(event) {
    this.#pause(event.status === "cancelled" ? "cancelled" : "interrupted");
    this.#end(this.run, event.status, event.error ?? event.output);
    this.run.hasReplied = Boolean(event.has_replied);
    this.run.ended = event.status !== "waiting" || this.run.hasReplied;
    if (["completed", "cancelled"].includes(event.status)) this.#drop();
  }

  #pause(outcome) {
    for (const attempts of this.#attempts.values()) for (const attempt of attempts) this.#end(attempt, outcome);
    this.#attempts.clear();
    this.working = false;
  }

  /** A background call ends only by an event of its own. */
  #drop() {
    const isSpared = (span) => Boolean(span) && ((span.isBackground && !span.outcome) || isSpared(span.parent));
    for (const span of this.#open) if (!isSpared(span)) this.#end(span, "cancelled");
  }

  #addExchange(event) {
    switch (event.type) {
      case "model.started": {
        const attempt = this.#leaf(event, "request", `Step ${++this.requests}`, { model: event.model });
        return this.#attempts.set(event.path, [...(this.#attempts.get(event.path) ?? []), attempt]);
      }
      case "model.finished":
        return this.#replied(event);
      case "question.asked": {
        const name = event.kind === "approval" ? "Approval" : "Question";
        const span = this.#leaf(event, "question", name, { input: event.prompt, question: event });
        this.#questions.set(event.id, span);
        for (let above = span; above; above = above.parent) above.asking++;
        return;
      }
      case "question.answered": {
        const span = this.#questions.get(event.id);
        for (let above = span; above; above = above.parent) above.asking--;
        Object.assign(span, { answer: event, waited: this.#at - Date.parse(span.at) });
        const verdict = event.approve ? "ok" : "denied";
        return this.#end(span, event.withdrawn ? "cancelled" : verdict, event.value ?? event.arguments ?? event.reason);
      }
    }
  }

  #replied({ path, reply, error }) {
    const attempt = this.#attempts.get(path)?.shift();
    if (!attempt) return;
    const { input_tokens: input = 0, output_tokens: output = 0, usd } = reply.usage ?? {};
    const calls = (reply.tool_calls ?? []).map((call) => call.name).join(", ");
    Object.assign(attempt, { reply, detail: brief(error ?? (calls ? `→ ${calls}` : (reply.text ?? ""))) });
    this.#end(attempt, error ? "error" : "ok", error);
    for (let span = attempt; span; span = span.parent) {
      span.usage.input += input;
      span.usage.output += output;
      span.usage.usd += usd ?? 0;
      span.usage.unpriced ||= usd == null && input + output > 0;
    }
  }

  #addWork(event) {
    const span = this.at(event.path);
    switch (event.type) {
      case "tool.requested":
        this.calls++;
        return this.#span(event, "call", event.tool, { input: event.arguments, detail: gist(event.arguments) });
      case "tool.decided":
        return Object.assign(span, { verdict: event.verdict, rule: event.rule, input: event.arguments ?? span.input });
      case "tool.started":
        return Object.assign(span, { effect: event.effect });
      case "tool.deferred":
        span.isBackground = true;
        return this.#note(event, "Pending", "It goes on in the background.");
      case "tool.retrying":
        return this.#note(event, `Retry ${event.retry}`, event.error);
      case "step.reopened":
        if (!span) return;
        this.#note(event, "Tried again", span.output);
        return this.#reopen(span);
      case "tool.finished":
        return this.#end(this.#span(event, "call", event.tool), event.outcome, event.value);
      case "strategy.started":
      case "part.started":
        return this.#span(event, "step", event.name, { key: keyOf(event.path) });
      case "strategy.finished":
        return this.#end(span, "ok", event.output);
      case "sleep.started":
        return this.#span(event, "sleep", keyOf(event.path), {
          input: `until ${new Date(event.until).toLocaleString()}`,
        });
      case "question.answered":
        return event.arguments && Object.assign(span, { input: event.arguments, detail: gist(event.arguments) });
      case "value.recorded":
        if (event.name) return;
        if (span?.kind === "signal") return this.#end(span, "timed out");
        return this.#end(this.#span(event, "step", keyOf(event.path)), event.failed ? "error" : "ok", event.value);
    }
  }

  #addWaitOrUndo(event) {
    const span = this.at(event.path);
    switch (event.type) {
      case "wait.started": {
        const until = event.until ? `, until ${new Date(event.until).toLocaleString()}` : "";
        const wait = this.#span(event, "signal", keyOf(event.path), { input: `the signal ${event.name}${until}` });
        // The server's view knows whether the signal had come already.
        const hasCome = event.changes.some((change) => change.kind === "signal");
        return hasCome ? this.#end(wait, "ok") : this.#reopen(wait);
      }
      case "wait.cancelled":
        return this.#end(span, "cancelled");
      case "signal.received":
        if (span) return this.#end(span, "ok", event.value);
        return this.run && this.#note(event, "Signal", `${event.name}, kept for a later wait`);
      case "undo.started":
        return this.#span(event, "step", "Undo", { input: undoList(event.items) });
      case "undo.finished": {
        const hasFailed = event.items.some((item) => ["failed", "unknown"].includes(item.status));
        span.detail = brief(undoList(event.items));
        return this.#end(span, hasFailed ? "error" : "ok", undoList(event.items));
      }
    }
  }

  #reopen(span) {
    Object.assign(span, { outcome: null, output: null, end: null });
    this.#open.add(span);
  }

  #span(event, kind, name, facts) {
    if (!this.at(event.path)) this.#paths.set(event.path, this.#leaf(event, kind, name, facts));
    return this.at(event.path);
  }

  #leaf({ path, seq, at }, kind, name, facts = {}) {
    let above = path;
    while (above && !this.at(above)) above = parentOf(above);
    const parent = kind === "run" ? this.root : (this.at(above) ?? this.run ?? this.root);
    const span = { kind, name, path, seq, at, parent, children: [], usage: noUsage(), asking: 0, start: this.clock };
    Object.assign(span, { depth: parent.depth + 1, run: parent.run ?? span, position: parent.children.push(span) });
    this.#open.add(span);
    return Object.assign(span, { detail: typeof facts.input === "string" ? brief(facts.input) : "" }, facts);
  }

  #note(event, name, input) {
    this.#end(this.#leaf(event, "note", name, { input }), "noted");
  }

  #end(span, outcome, output) {
    Object.assign(span, { outcome, output, end: this.clock });
    this.#open.delete(span);
  }
}
