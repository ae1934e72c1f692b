// Numbers and values as a person reads them. What is shown of a value is all that the value holds.

// Characters that are not drawn, or that reorder their neighbours. A line feed and a tab are not among them.
const UNSEEN =
  /[\0-\x08\x0b-\x1f\x7f-\x9f\u00ad\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u2069\ufeff\u{e0000}-\u{e007f}]/gu;

export const hidesText = (text) => text.search(UNSEEN) >= 0;

export function json(value, indent = 2) {
  const escaped = (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return JSON.stringify(value ?? null, null, indent).replace(UNSEEN, (found) => found.split("").map(escaped).join(""));
}

/** A 64-bit id would be rounded by JSON.parse, and then approved as another number. */
export function parse(text) {
  if (!JSON.rawJSON || !/\d{16}/.test(text)) return JSON.parse(text);
  const rounded = (value) => Number.isInteger(value) && !Number.isSafeInteger(value);
  return JSON.parse(text, (_, value, read) => (rounded(value) ? JSON.rawJSON(read.source) : value));
}

export const asText = (value) => (typeof value === "string" ? value : json(value));

export function brief(value, most = 120) {
  const text = (typeof value === "string" ? value : json(value, 0))
    .slice(0, most * 4)
    .replace(/\s+/g, " ")
    .trim();
  return text.length > most ? `${text.slice(0, most - 1)}…` : text;
}

export function gist(given) {
  const short = (value) => (Array.isArray(value) && value[0] instanceof Object ? `${value.length} listed` : value);
  const entries = Object.entries(given ?? {}).map(([name, value]) => [name, short(value)]);
  if (entries.length === 1) return brief(entries[0][1]);
  return brief(entries.map(([name, value]) => `${name}: ${brief(value, 40)}`).join(", "));
}

export function duration(ms) {
  if (ms < 999.5) return `${Math.round(ms)} ms`;
  if (ms < 100e3) return `${(ms / 1000).toFixed(1)} s`;
  return ms < 6e6 ? `${Math.round(ms / 60e3)} min` : `${(ms / 3.6e6).toFixed(1)} h`;
}

const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });
export const count = (number) => (number < 10000 ? number.toLocaleString("en") : COMPACT.format(number));

/** A price that is not known is never shown as nothing spent. */
export function cost(usage) {
  if (usage.unpriced) return usage.usd ? `≥ ${cost({ usd: usage.usd })}` : "unpriced";
  if (!usage.usd) return "$0";
  return usage.usd < 0.0001 ? "< $0.0001" : `$${usage.usd.toFixed(usage.usd < 1 ? 4 : 2)}`;
}

export function ago(moment) {
  const minutes = (Date.now() - Date.parse(moment)) / 60e3;
  if (minutes < 1) return "just now";
  if (minutes < 60) return `${Math.floor(minutes)} min ago`;
  return minutes < 1440 ? `${Math.floor(minutes / 60)} h ago` : new Date(moment).toLocaleDateString();
}
