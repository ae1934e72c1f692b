// A workflow's graph, with the progress of its latest run. The progress is read from the same spans as the trace.

import { byId, h, newId, put, setText, svg } from "./dom.js";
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
      this.#agent = agent;
      this.#seq = null;
      this.#charts = agent.graphs.flatMap((graph) => this.#unfold(graph, [graph.name]));
      const key = h("p.lead", null, "A dashed arrow is a router's choice. Pick a node to see it in the trace.");
      put(
        byId("graph"),
        this.#charts.map((chart) => chart.element),
        key,
      );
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
    const inner = graph.nodes
      .filter((node) => node.graph)
      .flatMap((node) => this.#unfold(node.graph, [...names, node.name]));
    return [new Chart(graph, names, show), ...inner];
  }
}

class Chart {
  #names;
  #nodes = new Map();
  #steps;
  #arrows;
  #visits = () => [];

  constructor(graph, names, show) {
    this.#names = names;
    this.#arrows = graph.edges.flatMap(arrowsOf);
    this.#steps = graph.nodes.map((node) => node.name);
    const joins = graph.edges.filter(({ sources }) => sources.length > 1).map(({ sources }) => sources.join(" "));
    const { corners, curves, width, height } = layout(["start", ...this.#steps, ...joins, "end"], this.#arrows);
    for (const [name, { x, y }] of corners) {
      const style = { left: `${x}px`, top: `${y}px`, width: `${WIDTH}px`, height: `${HEIGHT}px` };
      const leads = `Leads to ${this.#arrows
        .filter(({ from }) => from === name)
        .map(({ to }) => to)
        .join(", ")}`;
      const onclick = () => this.#visits(name).length && show(this.#visits(name).at(-1));
      const point = () =>
        h("span.node.point", { style }, h("b", null, joins.includes(name) ? "when all have run" : name));
      this.#nodes.set(name, this.#steps.includes(name) ? h("button.node", { style, onclick, title: leads }) : point());
    }
    const head = newId();
    const tip = svg("path", { d: "M0 0L8 4L0 8z" });
    const marker = svg(
      "marker",
      { id: head, markerUnits: "userSpaceOnUse", markerWidth: 8, markerHeight: 8, refX: 7, refY: 4, orient: "auto" },
      tip,
    );
    const lines = this.#arrows.map((arrow, index) => {
      const { d, x, y } = curves[index];
      arrow.element = svg(arrow.routed ? "path.arrow.routed" : "path.arrow", { d, "marker-end": `url(#${head})` });
      return [arrow.element, arrow.label && svg("text", { x, y }, arrow.label)];
    });
    const drawing = svg("svg", { width, height, "aria-hidden": "true" }, marker, lines);
    const canvas = h("div.canvas", { style: { width: `${width}px` } }, drawing, [...this.#nodes.values()]);
    this.progress = h("small");
    this.element = h(
      "div",
      null,
      h("div.row", null, h("h2", null, names.join(" › ")), this.progress),
      h("div.chart.card", null, canvas),
    );
  }

  update(spans) {
    const run = this.#names.reduce((above, name) => above && latest(above, name), spans.root);
    const parts = (run?.children ?? []).filter((span) => span.key);
    // A node's key is "ROUND.NAME", and a router's is "ROUND.after SOURCES".
    const keyed = Map.groupBy(parts, (span) => span.key.slice(span.key.indexOf(".") + 1));
    this.#visits = (name) => keyed.get(name) ?? [];
    const finished = (name) =>
      name === "start" ? Boolean(run) : this.#visits(name).some((span) => span.outcome === "ok");
    for (const [name, element] of this.#nodes) {
      const visits = this.#visits(name);
      const isPast = (one) => (one === "start" ? run : this.#visits(one).at(-1)?.outcome === "ok");
      const reached = name === "end" ? run?.outcome === "ok" : name.split(" ").every(isPast);
      const state = visits.length ? spans.state(visits.at(-1)) : reached ? "ok" : "not reached";
      element.dataset.tone = tone(state);
      if (element.matches("button"))
        put(element, mark(state), h("b", null, name), visits.length > 1 && h("small", null, `×${visits.length}`));
    }
    for (const { element, to, sources, routed } of this.#arrows) {
      const chosen = () => this.#visits(`after ${sources.join(" ")}`).some((span) => span.output?.includes(to));
      element.classList.toggle("taken", routed ? chosen() : sources.every(finished));
    }
    setText(
      this.progress,
      run ? `${this.#steps.filter(finished).length} of ${this.#steps.length} nodes have run` : "Not started",
    );
  }
}

/** A join is drawn as a node. Its name has a space, which no real node's can. */
function arrowsOf({ sources, targets, routed }) {
  const from = sources.join(" ");
  const meeting = sources.length > 1 ? sources.map((source) => ({ from: source, to: from, sources: [source] })) : [];
  return [...meeting, ...targets.map(({ node: to, label }) => ({ from, to, label, sources, routed }))];
}

function latest(above, name) {
  for (const span of above.children.toReversed()) {
    const found = span.name === name && ["step", "call"].includes(span.kind) ? span : latest(span, name);
    if (found) return found;
  }
}
