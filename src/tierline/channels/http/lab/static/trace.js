// The waterfall. Only the rows in sight are in the page, and each run has a time scale of its own.

import { Details } from "./details.js";
import { arrange, byId, h, newId, put } from "./dom.js";
import { cost, count, duration } from "./format.js";
import { empty, icon, mark, tone } from "./parts.js";

const ROW = 30; // Pixels, as in inspector.css.
const SPARE = 8; // Rows drawn beyond each edge.

export class Trace {
  #lab;
  #tree = byId("waterfall");
  #details;
  #rows = [];
  #views = new Map();
  #closed = new Set();
  #selected = null;
  #seq = -1;
  #following = true;

  constructor(lab) {
    this.#lab = lab;
    this.#details = new Details(lab, () => this.#deselect());
    this.#tree.onkeydown = (event) => this.#press(event);
    this.#tree.onscroll = () => {
      this.#following = this.#tree.scrollHeight - this.#tree.scrollTop - this.#tree.clientHeight < ROW;
      lab.draw();
    };
    put(
      byId("no-trace"),
      empty("request", "No steps yet", "Each request, call and subagent appears here as it happens."),
    );
  }

  select(span) {
    for (let above = span.parent; above; above = above.parent) if (this.#closed.has(above)) this.#fold(above, false);
    this.#selected = span;
    this.draw();
    const top = this.#rows.indexOf(span) * ROW;
    this.#tree.scrollTop = Math.max(top + ROW - this.#tree.clientHeight, Math.min(this.#tree.scrollTop, top));
    this.#tree.focus();
    this.#lab.draw();
  }

  draw() {
    const { spans, seq } = this.#lab.session;
    const grown = seq !== this.#seq;
    if (grown) this.#list(spans, seq);
    this.#details.draw(this.#selected);
    if (grown && this.#following && !this.#selected) this.#tree.scrollTop = this.#tree.scrollHeight;
    const first = Math.max(0, Math.floor(this.#tree.scrollTop / ROW) - SPARE);
    const rows = this.#rows.slice(first, first + Math.ceil(this.#tree.clientHeight / ROW) + 2 * SPARE);
    this.#views = new Map(rows.map((span) => [span, this.#views.get(span) ?? this.#view(span)]));
    rows.forEach((span, index) => this.#update(span, first + index, spans));
    arrange(
      byId("rows"),
      rows.map((span) => this.#views.get(span).element),
    );
    const active = this.#views.get(this.#selected)?.element.id;
    if (active) this.#tree.setAttribute("aria-activedescendant", active);
    else this.#tree.removeAttribute("aria-activedescendant");
    if (grown || spans.working) drawTotals(spans);
  }

  #list(spans, seq) {
    this.#rows = [];
    this.#seq = seq;
    const walk = (span) => {
      this.#rows.push(span);
      if (!this.#closed.has(span)) span.children.forEach(walk);
    };
    spans.root.children.forEach(walk);
    byId("rows").style.height = `${this.#rows.length * ROW}px`;
    byId("trace").classList.toggle("vacant", !this.#rows.length);
  }

  #view(span) {
    const onclick = (event) => {
      if (event.target.closest(".twisty")) this.#fold(span, !this.#closed.has(span));
      this.select(span);
    };
    const attributes = { id: newId(), role: "treeitem", "aria-level": span.depth, "data-kind": span.kind, onclick };
    return { element: h("div.span", { ...attributes, "aria-posinset": span.position }), bar: h("i") };
  }

  #update(span, index, spans) {
    const view = this.#views.get(span);
    const { element, bar } = view;
    const state = spans.state(span);
    const whole = Math.max(1, spans.length(span.run));
    const tokens = span.usage.input + span.usage.output;
    const time = span.kind === "note" ? "" : duration(span.waited ?? spans.length(span));
    const figures = [time, tokens ? count(tokens) : "", tokens ? cost(span.usage) : ""];
    element.style.top = `${index * ROW}px`;
    element.dataset.tone = tone(state);
    element.ariaSelected = span === this.#selected;
    element.ariaSetSize = span.parent.children.length;
    element.ariaExpanded = span.children.length ? !this.#closed.has(span) : null;
    const from = Math.min(1, (span.start - span.run.start) / whole);
    bar.style.setProperty("--from", from);
    bar.style.setProperty("--length", Math.min(1 - from, spans.length(span) / whole)); // It may outlast its run.
    const shown = JSON.stringify([state, span.detail]);
    if (shown !== view.shown) {
      // Only then, or a click could begin on one node and end on its replacement.
      view.shown = shown;
      view.cells = figures.map(() => h("span.figure"));
      const name = [
        h("span.twisty", null, icon("chevron")),
        icon(span.kind),
        h("b", null, span.name),
        h("small", null, span.detail),
      ];
      const label = h(
        "span.line",
        { style: { "--depth": Math.min(8, span.depth - 1) } },
        name,
        span.kind !== "note" && mark(state),
      );
      put(element, label, h("span.track", null, bar), view.cells);
    }
    view.cells.forEach((cell, column) => (cell.textContent = figures[column]));
  }

  #fold(span, closed) {
    if (closed) this.#closed.add(span);
    else this.#closed.delete(span);
    this.#seq = -1;
    return span;
  }

  #deselect() {
    this.#selected = null;
    this.#tree.focus();
    this.#lab.draw();
  }

  #press(event) {
    if (event.key === "Escape") return this.#deselect();
    const span = this.#selected;
    const rows = this.#rows;
    const by = (step) => rows[Math.max(0, Math.min(rows.length - 1, rows.indexOf(span) + step))];
    const page = Math.floor(this.#tree.clientHeight / ROW);
    const isOpen = span?.children.length && !this.#closed.has(span);
    const parent = span?.depth > 1 ? span.parent : by(0);
    const move = {
      ArrowDown: () => by(1),
      ArrowUp: () => by(-1),
      PageDown: () => by(page),
      PageUp: () => by(-page),
      Home: () => rows[0],
      End: () => rows.at(-1),
      ArrowLeft: () => (isOpen ? this.#fold(span, true) : parent),
      ArrowRight: () => (isOpen || !span ? by(1) : this.#fold(span, false)),
    }[event.key];
    if (!move || event.altKey) return;
    event.preventDefault();
    this.select(move());
  }
}

function drawTotals(spans) {
  const { usage } = spans.root;
  const totals = {
    Steps: count(spans.requests),
    Calls: count(spans.calls),
    Time: duration(spans.now),
    Tokens: count(usage.input + usage.output),
    Cost: cost(usage),
  };
  put(
    byId("totals"),
    Object.entries(totals).map(([name, value]) => h("div", null, h("dt", null, name), h("dd", null, value))),
  );
}
