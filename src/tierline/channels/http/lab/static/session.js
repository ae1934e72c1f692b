// The open session. All that is shown of it comes from its journal, so a reload in mid-run loses nothing.

import { linkTo } from "./address.js";
import { follow, get, path, post } from "./api.js";
import { Conversation } from "./conversation.js";
import { showError } from "./parts.js";
import { Spans } from "./spans.js";

export class Session {
  spans = new Spans();
  conversation = new Conversation();
  seq = 0;
  agent = null;
  goal = "";
  offline = false;
  #due = false; // Whether something has happened that the server is about to act on.
  #interruptedAt = -1; // The `seq` at which the server said that no process is running it.
  #changed;
  #stream;

  /** With no id, it is a session that the first message will create. */
  constructor(id, changed) {
    this.id = id;
    this.#changed = changed;
  }

  get status() {
    if (this.#interruptedAt === this.seq) return "interrupted";
    if (this.spans.working || this.#due) return "running";
    return this.spans.run ? (this.spans.run.outcome ?? "interrupted") : "new";
  }

  /** Whether it waits only for background calls, and so reads a message at once. */
  get hasReplied() {
    return this.status === "waiting" && Boolean(this.spans.run.hasReplied);
  }

  open() {
    this.close();
    if (!this.id) return;
    this.#stream = new AbortController();
    follow(this.id, this, this.#stream.signal).catch(showError);
  }

  close() {
    this.#stream?.abort();
  }

  connected() {
    this.offline = false;
    this.#changed(false);
  }

  disconnected() {
    this.offline = true;
    this.#changed(false);
  }

  receive(events) {
    for (const event of events) {
      if (event.type === "error") throw new Error(event.error);
      if (event.seq) this.#applyStored(event);
      for (const change of event.changes) this.conversation.apply(change);
    }
    this.#changed(events.some((event) => /^(run|question)\./.test(event.type)));
  }

  #applyStored(event) {
    this.seq = event.seq;
    this.spans.add(event);
    if (event.type === "session.created") this.agent = event.agent;
    if (event.type === "session.forked" && this.#due) this.#interruptedAt = event.seq; // It has a message to answer.
    if (/^(run|session)\./.test(event.type)) this.#due = false;
    if (["resume.requested", "undo.requested"].includes(event.type)) this.#due = true;
    if (event.type !== "input.received" || event.path) return;
    this.goal ||= event.text;
    this.#due = this.spans.run?.outcome !== "waiting" || this.spans.run.hasReplied;
  }

  /** A journal cannot say that its process has died, so the server is asked. */
  async check() {
    const seq = this.seq;
    if (this.status !== "running") return;
    const { status } = await get(path`sessions/${this.id}`);
    if (seq !== this.seq || status === "running") return;
    if (status === "interrupted") this.#interruptedAt = seq;
    this.#due = false;
    this.#changed(false);
  }

  async send(text, agent, without) {
    if (this.id) return post(path`sessions/${this.id}/messages`, { text, without });
    location.hash = linkTo((await post("sessions", { text, agent, without })).session);
  }

  cancel() {
    return post(path`sessions/${this.id}/cancel`);
  }

  resume() {
    return post(path`sessions/${this.id}/resume`);
  }

  async fork(at) {
    location.hash = linkTo((await post(path`sessions/${this.id}/fork`, { at })).session);
  }

  request(seq) {
    return get(path`sessions/${this.id}/requests/${seq}`);
  }
}
