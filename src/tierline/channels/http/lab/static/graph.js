// A workflow's graph, with the progress of its latest run. The progress is read from the same spans as the trace.

import { byId, h, newId, put, say, svg } from "./dom.js";
import { HEIGHT, WIDTH, layout } from "./layout.js";
import { mark, tone } from "./parts.js";

export class Graphs {
  #lab;
  #agent;
  #charts = [];
  #seq;

  constructor(lab) {
    this.#lab = lab;
  }

  draw() {
    const { agents, agent: name, session } = this.#lab;
    const agent = agents.described(name);
    if (agent !== this.#agent) {
      [this.#agent, this.#seq] = [agent, null];
      this.#charts = agent.graphs.flatMap((graph) => this.#unfold(graph, [graph.name]));
      const key = h("p.lead", null, "A dashed arrow is a router's choice, and a thick one is a join. Pick a node to see it in the trace.");
      put(byId("graph"), this.#charts.map((chart) => chart.element), key);
    }
    if (session.seq === this.#seq) return;
    this.#seq = session.seq;
    for (const chart of this.#charts) chart.update(session.spans);
  }

  /** A subgraph is drawn on its own, below the graph that holds it. */
  #unfold(graph, names) {
    const show = (span) => {
      this.#lab.tabs.show("trace");
      this.#lab.views.trace.select(span);
    };
    const inner = graph.nodes.filter((node) => node.graph).flatMap((node) => this.#unfold(node.graph, [...names, node.name]));
    return [new Chart(graph, names, show), ...inner];
  }
}

class Chart {
  #names;
  #nodes = new Map();
  #arrows;
  #visits = () => [];

  constructor(graph, names, show) {
    this.#names = names;
    this.#arrows = graph.edges.flatMap(({ sources, targets, routed }) =>
      sources.flatMap((from) => targets.map(({ node: to, label }) => ({ from, to, label, sources, routed }))),
    );
    const { corners, curves, width, height } = layout(["start", ...graph.nodes.map((node) => node.name), "end"], this.#arrows);
    for (const [name, { x, y }] of corners) {
      const style = { left: `${x}px`, top: `${y}px`, width: `${WIDTH}px`, height: `${HEIGHT}px` };
      const leads = `Leads to ${this.#arrows.filter(({ from }) => from === name).map(({ to }) => to).join(", ")}`;
      const onclick = () => this.#visits(name).length && show(this.#visits(name).at(-1));
      const isEnd = name === "start" || name === "end";
      this.#nodes.set(name, isEnd ? h("span.node.end", { style }, h("b", null, name)) : h("button.node", { style, onclick, title: leads }));
    }
    const head = newId();
    const tip = svg("path", { d: "M0 0L8 4L0 8z" });
    const marker = svg("marker", { id: head, markerUnits: "userSpaceOnUse", markerWidth: 8, markerHeight: 8, refX: 7, refY: 4, orient: "auto" }, tip);
    const lines = this.#arrows.map((arrow, index) => {
      const { d, x, y } = curves[index];
      const kind = arrow.routed ? "routed" : arrow.sources.length > 1 ? "join" : "plain";
      arrow.element = svg(`path.arrow.${kind}`, { d, "marker-end": `url(#${head})` });
      return [arrow.element, arrow.label && svg("text", { x, y }, arrow.label)];
    });
    const drawing = svg("svg", { width, height, "aria-hidden": "true" }, marker, lines);
    const canvas = h("div.canvas", { style: { width: `${width}px` } }, drawing, [...this.#nodes.values()]);
    this.progress = h("small");
    this.element = h("div", null, h("div.row", null, h("h2", null, names.join(" › ")), this.progress), h("div.chart.card", null, canvas));
  }

  update(spans) {
    const run = this.#names.reduce((above, name) => above && latest(above, name), spans.root);
    const parts = (run?.children ?? []).filter((span) => span.key);
    // A node's key is "ROUND.NAME", and a router's is "ROUND.after SOURCES".
    const keyed = Map.groupBy(parts, (span) => span.key.slice(span.key.indexOf(".") + 1));
    this.#visits = (name) => keyed.get(name) ?? [];
    const finished = (name) => (name === "start" ? Boolean(run) : this.#visits(name).some((span) => span.outcome === "ok"));
    for (const [name, element] of this.#nodes) {
      const visits = this.#visits(name);
      const reached = name === "end" ? run?.outcome === "ok" : finished(name);
      const state = visits.length ? spans.state(visits.at(-1)) : reached ? "ok" : "not reached";
      element.dataset.tone = tone(state);
      if (element.matches("button")) put(element, mark(state), h("b", null, name), visits.length > 1 && h("small", null, `×${visits.length}`));
    }
    for (const { element, to, sources, routed } of this.#arrows) {
      const chosen = () => this.#visits(`after ${sources.join(" ")}`).some((span) => span.output?.includes(to));
      element.classList.toggle("taken", routed ? chosen() : sources.every(finished));
    }
    const inner = [...this.#nodes.keys()].slice(1, -1);
    say(this.progress, run ? `${inner.filter(finished).length} of ${inner.length} nodes have run` : "Not started");
  }
}

function latest(above, name) {
  for (const span of above.children.toReversed()) {
    const found = span.name === name && ["step", "call"].includes(span.kind) ? span : latest(span, name);
    if (found) return found;
  }
}
