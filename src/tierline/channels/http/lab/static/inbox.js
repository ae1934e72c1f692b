// Every open question that this person may answer, from all sessions. A refresh keeps what they have typed.

import { linkTo } from "./address.js";
import { get } from "./api.js";
import { arrange, byId, h, setText } from "./dom.js";
import { brief } from "./format.js";
import { empty } from "./parts.js";
import { questionCard } from "./question.js";

const MOST = 50;

export class Inbox {
  #cards = new Map();
  #lab;

  constructor(lab) {
    this.#lab = lab;
  }

  async load() {
    const { questions } = await get("questions");
    setText(byId("waiting"), questions.length ? String(questions.length) : "");
    if (byId("inbox").hidden) return;
    const open = new Map(questions.map((one) => [JSON.stringify([one.session, one.id]), one]).reverse());
    for (const key of this.#cards.keys()) if (!open.has(key)) this.#cards.delete(key);
    // What is new goes last, so that it never slides under a pointer that is on its way to Approve.
    for (const [key, question] of open) {
      if (this.#cards.size < MOST && !this.#cards.has(key)) this.#cards.set(key, this.#card(question));
    }
    const rest = open.size > MOST ? [h("p.note", null, `${open.size - MOST} more wait behind these.`)] : [];
    const none = () => empty("inbox", "Nothing is waiting", "Approvals and questions from every session appear here.");
    arrange(byId("asked"), questions.length ? [...this.#cards.values(), ...rest] : [none()]);
  }

  #card(question) {
    const { me } = this.#lab;
    const { session, goal, agent, owner, tenant } = question;
    const title = brief(goal) || session;
    const readable = owner === me.name || me.roles.includes("admin");
    return h(
      "article",
      null,
      h("h2", null, readable ? h("a", { href: linkTo(session) }, title) : title),
      h("small", null, [tenant, agent, owner && `for ${owner}`].filter(Boolean).join(" · ")),
      questionCard(session, question, me, async () => {
        byId("to-inbox").focus();
        this.#lab.refresh();
        await this.load();
      }),
    );
  }
}
