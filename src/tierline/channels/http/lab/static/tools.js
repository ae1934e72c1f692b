// What the agent can call, and what its policy says of each. A switch only takes a tool away: it never allows one.

import { byId, h, newId, put } from "./dom.js";
import { block, chip, empty, fold } from "./parts.js";

const VERDICTS = { allow: "allowed", ask: "asks first", deny: "denied" };
const EFFECTS = {
  read: "Changes nothing",
  idempotent: "Changes things, and is safe to repeat",
  write: "Changes things, and is never repeated",
  composite: "Acts only through other calls",
};

export class Tools {
  #lab;
  #shown;

  constructor(lab) {
    this.#lab = lab;
  }

  draw() {
    const agent = this.#lab.agents.described(this.#lab.agent);
    if (agent === this.#shown) return;
    this.#shown = agent;
    if (!agent) return put(byId("tools"));
    put(
      byId("tools"),
      h("div.row", null, h("h2", null, agent.name), chip(agent.model), chip(agent.strategy)),
      agent.warnings.map((warning) => h("p.problem", null, warning)),
      agent.tools.length
        ? h("p.lead", null, "Switch a tool off to see what the agent does without it. It applies from your next run.")
        : empty("call", "No tools", "This agent lists no tools of its own."),
      agent.tools.map((tool) => this.#card(agent.name, tool)),
    );
  }

  #card(agent, { name, description, parameters, effect, labels, verdict, rule }) {
    const { agents } = this.#lab;
    const id = newId();
    const onchange = (event) => agents.switch(agent, name, event.target.checked);
    const signature = Object.keys(parameters.properties ?? {}).map((key) =>
      parameters.required?.includes(key) ? key : `${key}?`,
    );
    const does = chip(effect);
    const policy = chip(VERDICTS[verdict], verdict);
    does.title = EFFECTS[effect];
    policy.title = rule;
    return h(
      "article.tool.card",
      null,
      h(
        "div.row",
        null,
        h("h3", null, h("label", { for: id }, h("code", null, name))),
        h("input", { id, type: "checkbox", role: "switch", checked: !agents.without(agent).includes(name), onchange }),
      ),
      description && h("p.verbatim", null, description),
      h(
        "div.row.options",
        null,
        policy,
        does,
        labels.map((label) => chip(label)),
        rule !== "default" && h("small", null, `Rule: ${rule.replace(/^the rule `(.*)`$/, "$1")}`),
      ),
      fold(h("span.line", null, "Schema", h("small.code", null, `(${signature.join(", ")})`)), () => block(parameters)),
    );
  }
}
