// The list of sessions, which is a drawer on a small screen. A refresh keeps the links that are there, and so the focus.

import { linkTo, route } from "./address.js";
import { get, path } from "./api.js";
import { arrange, byId, h, put } from "./dom.js";
import { ago, brief } from "./format.js";
import { action, mark } from "./parts.js";

export class Sidebar {
  #links = new Map(); // By session: its summary, and its link in a list item.
  #next;
  #tenant;

  constructor(me) {
    const standing = [me.tenant, me.roles.join(", ")].filter(Boolean).join(" · ");
    put(byId("me"), h("b", null, me.name), h("small", null, standing));
    this.#tenant = me.tenant;
    byId("new").hidden = !me.roles.includes("user");
    byId("older").onclick = action(() => this.load(this.#next));
    byId("menu").onclick = () => this.#slide(true);
    byId("scrim").onclick = () => this.#slide(false);
    byId("sidebar").onclick = (event) => event.target.closest("a, #skip") && this.#slide(false);
    byId("sidebar").onkeydown = (event) => event.key === "Escape" && this.#slide(false);
    addEventListener("resize", () => byId("menu").offsetParent || this.#slide(false));
  }

  async load(before) {
    const { sessions, next } = await get(before ? path`sessions?before=${before}` : "sessions");
    if (before || this.#links.size <= sessions.length) this.#next = next;
    for (const summary of sessions) this.#list(summary);
    const listed = [...this.#links.values()].sort((one, other) => other.updated - one.updated);
    arrange(
      byId("sessions"),
      listed.map(({ item }) => item),
    );
    byId("listed").hidden = !listed.length;
    byId("older").hidden = !this.#next;
    this.markCurrent();
  }

  /** Marks the link to what is open. */
  markCurrent() {
    const { session, inbox } = route();
    const sessionLink = session ? this.#links.get(session)?.item.firstChild : byId("new");
    const open = inbox ? byId("to-inbox") : sessionLink;
    byId("sidebar").querySelector("[aria-current]")?.removeAttribute("aria-current");
    open?.setAttribute("aria-current", "page");
  }

  #list({ session, agent, goal, status, updated, tenant }) {
    const known = this.#links.get(session);
    const item = known?.item ?? h("li", null, h("a.entry", { href: linkTo(session) }));
    const title = brief(goal, 80) || session;
    const facts = [tenant !== this.#tenant && tenant, agent, ago(updated)].filter(Boolean).join(" · ");
    const shown = JSON.stringify([status, title, facts]);
    if (shown !== known?.shown)
      put(item.firstChild, mark(status), h("div", null, h("b", null, title), h("small", null, facts)));
    this.#links.set(session, { item, shown, updated: Date.parse(updated) });
  }

  #slide(open) {
    if (byId("main").inert === open) return;
    byId("main").inert = open;
    byId("menu").ariaExpanded = open;
    byId("lab").classList.toggle("drawn", open);
    byId(open ? "to-inbox" : "menu").focus();
  }
}
