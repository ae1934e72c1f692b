// Ties the views to the address and to the open session. They are drawn once a frame at most, and only while in sight.

import { route } from "./address.js";
import { Agents } from "./agents.js";
import { Chat } from "./chat.js";
import { Composer } from "./composer.js";
import { byId, nextFrame, setText } from "./dom.js";
import { brief } from "./format.js";
import { Graphs } from "./graph.js";
import { Inbox } from "./inbox.js";
import { showError, tone } from "./parts.js";
import { Session } from "./session.js";
import { Sidebar } from "./sidebar.js";
import { Tabs } from "./tabs.js";
import { Tools } from "./tools.js";
import { Trace } from "./trace.js";

const POLL = 5000; // Milliseconds between looks at the lists, which no stream announces.
const SETTLE = 400;
const TICK = 200;

export class Lab {
  draw = nextFrame(() => this.#draw());
  #refreshing = null;

  constructor(me, agents) {
    this.me = me;
    this.agents = new Agents(agents, this.draw);
    this.tabs = new Tabs(this.draw);
    this.sidebar = new Sidebar(me);
    this.inbox = new Inbox(this);
    this.composer = new Composer(this);
    addEventListener("hashchange", () => this.#go());
    addEventListener("resize", this.draw);
    // A browser allows six connections to a server, so a tab that is out of sight gives its stream up.
    document.addEventListener("visibilitychange", () => (document.hidden ? this.session.close() : this.session.open()));
    setInterval(() => document.hidden || this.refresh(), POLL);
    setInterval(() => this.session.spans.working && this.draw(), TICK);
    if (!me.roles.includes("user")) history.replaceState(null, "", "#inbox"); // An approver has no sessions.
    this.#go();
    this.#refresh();
  }

  /** The name of the agent that the next message goes to. */
  get agent() {
    return this.session.agent ?? this.agents.chosen;
  }

  refresh() {
    this.#refreshing ??= setTimeout(() => this.#refresh(), SETTLE);
  }

  async #refresh() {
    this.#refreshing = null;
    // A look that fails is made again at the next poll, and the status already says when the server is away.
    await Promise.allSettled([this.sidebar.load(), this.inbox.load(), this.session.check()]);
  }

  #go() {
    const { session, inbox } = route();
    this.session?.close();
    this.session = new Session(session, (listed) => {
      if (listed) this.refresh();
      this.draw();
    });
    this.views = { chat: new Chat(this), trace: new Trace(this), tools: new Tools(this), graph: new Graphs(this) };
    this.session.open();
    this.tabs.cover(inbox);
    this.sidebar.markCurrent();
    this.#draw();
    if (inbox) this.inbox.load().catch(showError);
    else if (!session) this.composer.focus();
  }

  #draw() {
    const { session, tabs } = this;
    const title = route().inbox
      ? "Inbox"
      : brief(session.goal) || (session.id ? `Session ${session.id}` : "New session");
    const status = session.offline ? "reconnecting" : session.status;
    setText(byId("title"), title);
    setText(document.querySelector("title"), `${brief(title, 40)} · Agent Lab`);
    setText(byId("status"), status === "new" ? "" : status);
    byId("status").dataset.tone = tone(status);
    tabs.draw(this.agents.described(this.agent)?.graphs.length > 0);
    this.composer.draw();
    for (const [name, view] of Object.entries(this.views)) if (!byId(name).hidden) view.draw();
  }
}
