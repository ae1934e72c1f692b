// Markdown's blocks, built as nodes. HTML in the text stays text, and any prefix of a text can be drawn.

import { h } from "./dom.js";
import { inline } from "./inline.js";

const LONGEST = 200_000; // Characters, and levels of quotes and lists. Past either, the text is shown as it is.
const DEEPEST = 12;
const WIDEST = 40; // Columns of a table.
const FENCE = /^ {0,3}(`{3,}(?!`)(?=[^`]*$)|~{3,})/;
const HEADING = /^ {0,3}(#{1,6}) (.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( {0,3})([-*+]|\d{1,9}[.)]) {1,4}/;
const DIVIDER = /^\s*:?-+:?\s*$/;

/** Shows a text that grows. Only the blocks that have changed are built again, so a selection in the others stays. */
export class Prose {
  element = h("div.prose");
  #sources = [];

  show(text) {
    const found = text.length > LONGEST ? [plain(text)] : blocks(text.split(/\r\n?|\n/), 0);
    const changed = found.findIndex((block, index) => block.source !== this.#sources[index]);
    const kept = changed < 0 ? found.length : changed;
    for (let extra = this.#sources.length - kept; extra > 0; extra--) this.element.lastChild.remove();
    for (const block of found.slice(kept)) this.element.append(block.build());
    this.#sources = found.map((block) => block.source);
  }
}

const plain = (text) => ({ source: text, build: () => h("p.verbatim", null, text) });
const nested = (lines, depth) => blocks(lines, depth + 1).map((block) => block.build());

function blocks(lines, depth) {
  if (depth > DEEPEST) return [plain(lines.join("\n"))];
  const found = [];
  for (let at = 0; at < lines.length; at++) {
    if (!lines[at].trim()) continue;
    const [end, build] = (kindAt(lines, at) ?? paragraph)(lines, at, depth);
    found.push({ source: lines.slice(at, end).join("\n"), build });
    at = end - 1;
  }
  return found;
}

function kindAt(lines, at) {
  const line = lines[at];
  if (FENCE.test(line)) return fenced;
  if (HEADING.test(line)) return heading;
  if (RULE.test(line)) return () => [at + 1, () => h("hr")];
  if (QUOTE.test(line)) return quote;
  if (ITEM.test(line)) return list;
  const under = line.includes("|") && lines[at + 1]?.includes("|") && cells(lines[at + 1]);
  return under && under.length <= WIDEST && under.every((cell) => DIVIDER.test(cell)) ? table : null;
}

function until(lines, at, stops) {
  while (at < lines.length && !stops(lines[at], at)) at++;
  return at;
}

function paragraph(lines, at) {
  const end = until(lines, at + 1, (line, index) => !line.trim() || kindAt(lines, index));
  return [end, () => h("p", null, inline(lines.slice(at, end).join("\n").trim()))];
}

function fenced(lines, at) {
  const fence = FENCE.exec(lines[at])[1];
  const end = until(lines, at + 1, (line) => line.trim().startsWith(fence) && /^[`~]+$/.test(line.trim()));
  return [end + 1, () => h("pre.block", null, h("code", null, lines.slice(at + 1, end).join("\n")))];
}

/** All are of one level in the page's outline, which a reply has no say in. */
function heading(lines, at) {
  const [, marks, text] = HEADING.exec(lines[at]);
  return [at + 1, () => h(text.trim() ? "h3" : "p", { "data-level": marks.length }, inline(text))];
}

function quote(lines, at, depth) {
  const end = until(lines, at, (line) => !QUOTE.test(line));
  const inner = () => lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return [end, () => h("blockquote", null, nested(inner(), depth))];
}

function list(lines, at, depth) {
  const [, margin, first] = ITEM.exec(lines[at]);
  const numbered = (marker) => /\d/.test(marker);
  const items = [];
  let end = at;
  let indent = 0;
  for (; end < lines.length; end++) {
    const line = lines[end];
    const item = ITEM.exec(lines[end]);
    const spaces = line.search(/\S/);
    if (spaces < 0 || spaces >= margin.length + 2) items.at(-1).push(line.slice(Math.min(spaces, indent)).trimEnd());
    else if (item && numbered(item[2]) === numbered(first) && !RULE.test(line)) {
      indent = item[0].length;
      items.push([line.slice(indent).replace(/^\[( |x)\] /i, (_, tick) => (tick === " " ? "☐ " : "☑ "))]);
    } else break;
  }
  const build = () => items.map((item) => h("li", null, nested(item, depth)));
  return [end, () => (numbered(first) ? h("ol", { start: parseInt(first) }, build()) : h("ul", null, build()))];
}

function table(lines, at) {
  const end = until(lines, at + 2, (line) => !line.includes("|"));
  const sides = cells(lines[at + 1]).map((cell) => (/:$/.test(cell) ? (/^:/.test(cell) ? "center" : "end") : "start"));
  const row = (tag, line) => {
    const cell = (text, index) => h(text ? tag : "td", { style: { "text-align": sides[index] } }, inline(text));
    return h("tr", null, cells(line).slice(0, sides.length).map(cell));
  };
  const body = () =>
    h(
      "tbody",
      null,
      lines.slice(at + 2, end).map((line) => row("td", line)),
    );
  return [end, () => h("div.wide", { tabindex: 0 }, h("table", null, h("thead", null, row("th", lines[at])), body()))];
}

function cells(line) {
  const parts = line
    .trim()
    .replace(/^\||(?<!\\)\|$/g, "")
    .split(/(?<!\\)\|/);
  return parts.map((cell) => cell.trim().replaceAll("\\|", "|"));
}
