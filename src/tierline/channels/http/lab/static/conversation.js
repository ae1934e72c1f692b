// The items of the chat. The server folds the journal, and this only keeps what its view changes say.

import { asText, brief } from "./format.js";

const ENDINGS = { failed: "The run failed.", limit: "The run met a limit.", cancelled: "The run was stopped." };

export class Conversation {
  items = []; // Each has a `version`, which rises when it has to be drawn again.
  questions = new Map(); // The open ones, by id.
  todos = [];
  #open = new Map(); // By id, the replies and calls that can still change.
  #run;
  #signals = ""; // Those that the last note named.

  apply(change) {
    switch (change.type) {
      case "message":
        return this.#applyMessage(change);
      case "tool_call":
        return this.#applyCall(change);
      case "question":
        return this.#applyQuestion(change);
      case "notice":
        return this.#applyNotice(change);
      case "run":
        return this.#applyRun(change);
      case "todos":
        this.todos = change.todos;
    }
  }

  #applyMessage({ what, id, is_root, delta, text, reasoning, files, ...sources }) {
    if (what === "queued") return this.#push("user", { text, files });
    if (what === "started" && is_root) {
      return this.#open.set(id, this.#push("reply", { text: "", reasoning: "", streaming: true }));
    }
    const reply = this.#open.get(id);
    if (!reply) return;
    switch (what) {
      case "text":
      case "reasoning":
        return update(reply, { [what]: reply[what] + delta });
      case "retracted":
        return update(reply, { text: "" });
      case "dropped":
        this.#open.delete(id);
        return this.items.splice(this.items.lastIndexOf(reply), 1);
      case "completed":
        this.#open.delete(id);
        update(reply, { text, reasoning, streaming: false });
        return this.#noteSources(sources);
    }
  }

  #noteSources({ server_tool_calls, citations }) {
    for (const call of server_tool_calls) this.#note(`The provider ran ${call.name} ${asText(call.arguments ?? {})}`);
    const sources = new Set(citations.map(({ title = "", url = "" }) => `${title} ${url}`.trim()));
    for (const source of sources) this.#note(`Source: ${source}`);
  }

  #applyCall({ what, ...fields }) {
    if (!this.#open.has(fields.id)) this.#open.set(fields.id, this.#push("call", { arguments: {} }));
    update(this.#open.get(fields.id), { ...fields, finished: what === "finished" });
    if (what === "finished") this.#open.delete(fields.id);
    if (what === "retrying") this.#note(`Retry ${fields.retries} of ${fields.tool}, after: ${brief(fields.error)}`);
  }

  #applyQuestion(change) {
    if (change.what === "opened") return this.questions.set(change.id, change);
    const { title, prompt, is_call_approval } = this.questions.get(change.id);
    const { outcome, reason, value } = change;
    const parts = [
      title,
      !is_call_approval && prompt,
      outcome,
      value !== null && `Answer: ${asText(value)}`,
      reason && `Reason: ${reason}`,
    ];
    this.#note(parts.filter(Boolean).join(" "));
    this.questions.delete(change.id);
  }

  /** Nudges and the errors of single attempts are left to the trace. */
  #applyNotice({ kind, text }) {
    switch (kind) {
      case "warning":
        return this.#note(text, "limit");
      case "fallback":
        return this.#note(`Trying ${text} instead.`);
      case "compaction":
        return this.#note(`The conversation was compacted, by ${text}.`);
      case "handoff":
        return this.#note(`Handed over to ${text}.`);
      case "signal":
      case "retry":
      case "undo":
        return this.#note(text);
      case "fork":
        return this.#push("note", { text: "Forked from ", session: text });
    }
  }

  #applyRun({ what, id, without, status, error, wake_at, waiting_for = [] }) {
    if (what === "started" && id !== this.#run) {
      this.#run = id;
      if (without.length) this.#note(`Switched off for this run: ${without.join(", ")}`);
    }
    if (status in ENDINGS) this.#note(error ?? ENDINGS[status], status);
    if (what !== "finished") return;
    const until = wake_at && `until ${new Date(wake_at).toLocaleString()}`;
    const signals = status === "waiting" ? brief(waiting_for.join(", "), 400) : "";
    if (signals && signals !== this.#signals) {
      const noun = waiting_for.length > 1 ? "signals" : "signal";
      this.#note(`Waiting for the ${noun} ${signals}${until ? `, or ${until}` : ""}.`);
    }
    if (until && !signals) this.#note(`Asleep ${until}.`);
    this.#signals = signals;
  }

  #note(text, state) {
    this.#push("note", { text, state });
  }

  #push(kind, fields) {
    this.items.push({ kind, version: 0, ...fields });
    return this.items.at(-1);
  }
}

function update(item, fields) {
  Object.assign(item, fields, { version: item.version + 1 });
}
