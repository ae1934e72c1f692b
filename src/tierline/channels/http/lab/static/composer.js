// The message box. A message leaves it only once the server has taken it.

import { byId, h, put } from "./dom.js";
import { action, chip } from "./parts.js";

const PROMPTS = { running: "Steer the run", waiting: "Queue a message for when the run goes on" };

export class Composer {
  #lab;
  #box = byId("message");
  #shown;

  constructor(lab) {
    this.#lab = lab;
    byId("composer").onsubmit = action(() => this.#send());
    byId("stop").onclick = action(() => lab.session.cancel().then(() => this.focus()));
    byId("skip").onclick = () => {
      if (!byId("inbox").hidden) location.hash = "";
      lab.tabs.show("chat");
      setTimeout(() => this.focus());
    };
    this.#box.onkeydown = (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      byId("composer").requestSubmit();
    };
  }

  focus() {
    this.#box.focus();
  }

  draw() {
    const { session, agents, agent } = this.#lab;
    const without = agents.without(agent);
    const shown = JSON.stringify([session.status, session.hasReplied, agent, without]);
    if (shown === this.#shown) return;
    this.#shown = shown;
    this.#box.placeholder = (!session.hasReplied && PROMPTS[session.status]) || `Message ${agent}`;
    byId("stop").hidden = !["running", "waiting", "interrupted"].includes(session.status);
    put(byId("recipient"), h("small", null, agent), without.length > 0 && chip(`without ${without.join(", ")}`, "ask"));
  }

  async #send() {
    const { session, agents, agent, views } = this.#lab;
    const text = this.#box.value;
    if (!text.trim()) return;
    await session.send(text, agent, agents.without(agent));
    if (this.#box.value.startsWith(text)) this.#box.value = this.#box.value.slice(text.length);
    views.chat.toEnd();
  }
}
