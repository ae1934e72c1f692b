// Markdown within a line. A link leads only to the web or to mail, and an image is a link, so no text can load anything.

import { h } from "./dom.js";

const DEEPEST = 8;
const SCHEMES = ["http:", "https:", "mailto:"];
// Each form stops at the next character that could begin it again, so a search takes time in step with the text.
const FORMS = [
  /\\(?<escaped>[!-/:-@[-`{-~])/,
  /``(?<wide>(?:[^`]|`(?!`))+)``|`(?<code>[^`]+)`/,
  /(?<image>!?)\[(?<label>[^[\]]*)\]\((?<target>(?:[^\s()]|\([^\s()]*\))*)(?: "[^"]*")?\)/,
  /<(?<angled>(?:https?:|mailto:)[^\s<>]+)>/,
  /(?<bare>https?:\/\/(?:[^\s<>()]|\([^\s<>()]*\))*(?:[\w/=#-]|\([^\s<>()]*\)))/,
  /(?<marks>\*+|_+|~~)/,
  /(?<newline>\n)/,
];
const TOKEN = new RegExp(FORMS.map((form) => form.source).join("|"), "g");
const WORD = /[\p{L}\p{N}]/u;

export function inline(text, linked = false) {
  const nodes = [];
  const open = [];
  let done = 0;
  for (const found of text.matchAll(TOKEN)) {
    nodes.push(text.slice(done, found.index));
    done = found.index + found[0].length;
    if (found.groups.marks) emphasise(nodes, open, found[0], text[found.index - 1] ?? " ", text[done] ?? " ");
    else nodes.push(leaf(found.groups, linked));
  }
  return [...nodes, text.slice(done)];
}

function leaf({ escaped, wide, code, image, label, target, angled, bare, newline }, linked) {
  if (escaped) return escaped;
  if (newline) return h("br");
  if (wide ?? code) return h("code", null, wide?.trim() ?? code);
  if (angled ?? bare) return linked ? (angled ?? bare) : link(angled ?? bare, angled ?? bare);
  return link(target, image ? `Image: ${label || target}` : label.trim() ? inline(label, true) : target);
}

function link(target, content) {
  const url = URL.canParse(target) && new URL(target);
  if (!url || !SCHEMES.includes(url.protocol)) return h("span", null, content);
  return h("a", { href: url.href, title: url.href, target: "_blank", rel: "noopener noreferrer" }, content);
}

/** Closes what these marks can close. Those that are left stay text until later ones close them. */
function emphasise(nodes, open, marks, before, after) {
  const inWord = marks[0] === "_" && WORD.test(before) && WORD.test(after);
  while (marks && !inWord && /\S/.test(before)) {
    const depth = open.findLastIndex((at) => nodes[at][0] === marks[0]);
    if (depth < 0) break;
    const at = open[depth];
    const width = Math.min(2, marks.length, nodes[at].length);
    const emphasis = width === 2 ? "strong" : "em";
    const tag = marks[0] === "~" ? "del" : emphasis;
    nodes.push(h(tag, null, nodes.splice(at + 1)));
    nodes[at] = nodes[at].slice(width);
    marks = marks.slice(width);
    open.length = nodes[at] ? depth + 1 : depth;
    if (marks.length > 3) break;
  }
  const opens = marks && marks.length <= 3 && /\S/.test(after) && !(marks[0] === "_" && WORD.test(before));
  if (opens && open.length < DEEPEST) open.push(nodes.length);
  nodes.push(marks);
}
