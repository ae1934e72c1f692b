// The conversation. Only its latest items are in the page, so a long session costs a frame no more than a short one.

import { arrange, byId, h, put, setText } from "./dom.js";
import { itemView } from "./items.js";
import { action, chip, fold, mark } from "./parts.js";
import { questionCard } from "./question.js";

const PAGE = 60;
const MOST_QUESTIONS = 20;
const NEAR = 40; // Pixels from the end within which the view follows what is new.
const RESUMABLE = ["interrupted", "failed", "limit"];

export class Chat {
  #lab;
  #scroller = byId("scroller");
  #views = new Map();
  #cards = new Map();
  #first = 0;
  #following = true;
  #todos;
  #status;

  constructor(lab) {
    this.#lab = lab;
    put(byId("agents"), !lab.session.id && this.#picker()).hidden = Boolean(lab.session.id);
    byId("earlier").onclick = () => this.#showEarlier();
    let top = 0;
    this.#scroller.onscroll = () => {
      const { scrollHeight, scrollTop, clientHeight } = this.#scroller;
      this.#following = scrollHeight - scrollTop - clientHeight < NEAR || (this.#following && scrollTop >= top);
      top = scrollTop;
    };
  }

  toEnd() {
    this.#following = true;
    this.#lab.draw();
  }

  draw() {
    const { items } = this.#lab.session.conversation;
    if (this.#following) this.#first = Math.max(this.#first, items.length - PAGE);
    const changes = [
      this.#drawItems(items.slice(this.#first)),
      this.#drawQuestions(),
      this.#drawTodos(),
      this.#drawStatus(),
    ];
    byId("earlier").hidden = !this.#first;
    setText(byId("earlier"), `Show earlier (${this.#first.toLocaleString("en")})`);
    if (this.#following && changes.includes(true) && items.length)
      this.#scroller.scrollTop = this.#scroller.scrollHeight;
  }

  #drawItems(items) {
    const { conversation, status } = this.#lab.session;
    const blocked = new Set([...conversation.questions.values()].flatMap((question) => question.blocks));
    const stateOf = (call) => {
      if (call.finished) return call.status;
      return blocked.has(call.id) ? "waiting" : status;
    };
    let changed = false;
    this.#views = new Map(items.map((item) => [item, this.#views.get(item) ?? itemView(item)]));
    for (const [item, view] of this.#views) {
      const state = item.kind === "call" && stateOf(item);
      const version = `${item.version} ${state}`;
      if (version === view.version) continue;
      view.version = version;
      changed = true;
      view.update?.(state);
    }
    arrange(
      byId("items"),
      [...this.#views.values()].map((view) => view.element),
    );
    return changed;
  }

  #drawQuestions() {
    const { session, me, composer } = this.#lab;
    const open = [...session.conversation.questions.values()].slice(0, MOST_QUESTIONS);
    const added = open.some((question) => !this.#cards.has(question));
    const card = (question) => this.#cards.get(question) ?? questionCard(session.id, question, me, () => this.toEnd());
    const hadFocus = byId("questions").contains(document.activeElement);
    this.#cards = new Map(open.map((question) => [question, card(question)]));
    arrange(byId("questions"), [...this.#cards.values()]);
    if (hadFocus && !byId("questions").contains(document.activeElement)) composer.focus();
    return added;
  }

  #drawTodos() {
    const { todos } = this.#lab.session.conversation;
    if (todos === this.#todos) return false;
    this.#todos = todos;
    const done = todos.filter((todo) => todo.status === "done").length;
    const doing = todos.find((todo) => todo.status === "doing");
    const summary = h(
      "span.line",
      null,
      h("b", null, "Plan"),
      chip(`${done} of ${todos.length}`),
      h("small", null, doing?.text),
    );
    const row = ({ status, text }) => h("li", { "data-status": status }, mark(status), text);
    const plan = fold(summary, () => h("ul", { tabindex: 0, "aria-label": "Plan" }, todos.map(row)));
    plan.open = byId("todos").firstChild?.open ?? false;
    plan.refill();
    put(byId("todos"), todos.length > 0 && plan);
    return true;
  }

  #drawStatus() {
    const { session, composer } = this.#lab;
    if (session.status === this.#status) return false;
    this.#status = session.status;
    const resume = action(() => session.resume().then(() => composer.focus()));
    put(
      byId("activity"),
      this.#status === "running" && h("p.note", null, mark("running"), "Working…"),
      RESUMABLE.includes(this.#status) && h("button", { onclick: resume }, "Resume the run"),
    );
    return true;
  }

  #showEarlier() {
    const fromEnd = this.#scroller.scrollHeight - this.#scroller.scrollTop;
    this.#following = false;
    this.#first = Math.max(0, this.#first - PAGE);
    this.draw();
    this.#scroller.scrollTop = this.#scroller.scrollHeight - fromEnd;
    if (!this.#first) this.#scroller.focus();
  }

  #picker() {
    const { agents } = this.#lab;
    const choice = ({ name, description, model }) =>
      h(
        "label.card",
        null,
        h("input", {
          type: "radio",
          name: "agent",
          checked: name === agents.chosen,
          onchange: () => agents.choose(name),
        }),
        h("span", null, h("b", null, name), h("small", null, description)),
        chip(model),
      );
    return [
      h("legend", null, agents.all.length > 1 ? "Choose an agent" : "Start a session"),
      h("p", null, "Give it a task, and watch each step that it takes."),
      agents.all.map(choice),
    ];
  }
}
