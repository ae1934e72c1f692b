// Which panes are in sight. A wide window always shows the chat, beside one other; a narrow one shows one at a time.

import { byId } from "./dom.js";

const NAMES = ["chat", "trace", "tools", "graph"];
const WIDE = matchMedia("(min-width: 1180px)"); // As in shell.css.

export class Tabs {
  #wanted = "chat";
  #offered = NAMES;
  #covered = false;
  #changed;

  constructor(changed) {
    this.#changed = changed;
    for (const name of NAMES) byId(`tab-${name}`).onclick = () => this.show(name);
    byId("tabs").onkeydown = (event) => {
      const at = this.#offered.indexOf(this.#wanted) + 1 || 1;
      const to = { ArrowLeft: at - 2, ArrowRight: at % this.#offered.length, Home: 0, End: -1 }[event.key];
      if (to === undefined) return;
      event.preventDefault();
      this.show(this.#offered.at(to));
      byId(`tab-${this.#wanted}`).focus();
    };
  }

  show(name) {
    if (name !== "chat" || !WIDE.matches) this.#wanted = name;
    this.draw(this.#offered.includes("graph"));
    this.#changed();
  }

  /** The inbox takes the place of all the panes. */
  cover(covered) {
    this.#covered = covered;
    this.show("chat");
  }

  draw(hasGraph) {
    this.#offered = NAMES.filter((name) => (name !== "chat" || !WIDE.matches) && (name !== "graph" || hasGraph));
    const shown = this.#offered.includes(this.#wanted) ? this.#wanted : this.#offered[0];
    byId("tabs").hidden = this.#covered;
    byId("inbox").hidden = !this.#covered;
    byId("chat").role = WIDE.matches ? null : "tabpanel";
    for (const name of NAMES) {
      const tab = byId(`tab-${name}`);
      tab.hidden = !this.#offered.includes(name);
      tab.ariaSelected = name === shown;
      tab.tabIndex = name === shown ? 0 : -1;
      byId(name).hidden = this.#covered || !(name === shown || (name === "chat" && WIDE.matches));
    }
  }
}
