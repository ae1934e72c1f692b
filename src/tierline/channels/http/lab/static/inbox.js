// Every open question that this person may answer, from all sessions. A refresh keeps what they have typed.

import { linkTo } from "./address.js";
import { get } from "./api.js";
import { arrange, byId, h, say } from "./dom.js";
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
    say(byId("waiting"), questions.length ? String(questions.length) : "");
    if (byId("inbox").hidden) return;
    const keyed = questions.slice(0, MOST).map((question) => [JSON.stringify([question.session, question.id]), question]);
    this.#cards = new Map(keyed.map(([key, question]) => [key, this.#cards.get(key) ?? this.#card(question)]));
    const rest = questions.length > MOST ? [h("p.note", null, `${questions.length - MOST} more wait behind these.`)] : [];
    const none = () => empty("inbox", "Nothing is waiting", "Approvals and questions from every session appear here.");
    arrange(byId("asked"), questions.length ? [...this.#cards.values(), ...rest] : [none()]);
  }

  #card(question) {
    const { me } = this.#lab;
    const { session, goal, agent, owner } = question;
    const title = brief(goal) || session;
    const readable = owner === me.name || me.roles.includes("admin");
    return h(
      "article",
      null,
      h("h2", null, readable ? h("a", { href: linkTo(session) }, title) : title),
      h("small", null, [agent, owner && `for ${owner}`].filter(Boolean).join(" · ")),
      questionCard(session, question, me, async () => {
        byId("to-inbox").focus();
        this.#lab.refresh();
        await this.load();
      }),
    );
  }
}
