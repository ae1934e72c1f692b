// The served agents, which of them a new session gets, and the tools that are switched off. Choices last as the tab does.

import { get, path } from "./api.js";
import { showError } from "./parts.js";

const CHOICES = `tierline choices ${location.pathname}`;
const RETRY = 10_000;

export class Agents {
  #described = new Map();
  #changed;
  #chosen;
  #off;

  constructor(all, changed) {
    const { chosen, off } = JSON.parse(sessionStorage.getItem(CHOICES)) ?? {};
    this.all = all;
    this.#changed = changed;
    this.#chosen = chosen;
    this.#off = new Map(off);
  }

  get chosen() {
    return (this.all.find((agent) => agent.name === this.#chosen) ?? this.all[0]).name;
  }

  choose(name) {
    this.#chosen = name;
    this.#keep();
  }

  /** The agent with its tools and graphs, or nothing until the server has answered. */
  described(name) {
    if (!this.#described.has(name)) {
      this.#described.set(name, null);
      const keep = (agent) => {
        this.#described.set(name, agent);
        this.#changed();
      };
      get(path`agents/${name}`).then(keep, (error) => {
        if (error.status !== 404) setTimeout(() => this.#described.delete(name), RETRY);
        showError(error);
      });
    }
    return this.#described.get(name);
  }

  without(name) {
    const tools = this.described(name)?.tools;
    return (this.#off.get(name) ?? []).filter((off) => !tools || tools.some((tool) => tool.name === off));
  }

  switch(name, tool, on) {
    this.#off.set(name, [...this.without(name).filter((off) => off !== tool), ...(on ? [] : [tool])]);
    this.#keep();
  }

  #keep() {
    sessionStorage.setItem(CHOICES, JSON.stringify({ chosen: this.#chosen, off: [...this.#off] }));
    this.#changed();
  }
}
