// The fields of a question. One that was not touched gives back exactly the value that it was made from.

import { h, newId } from "./dom.js";
import { count, hidesText, json, parse } from "./format.js";

const ROWS = 8; // A value with more may have to be scrolled, so its label says how long it is.

/** An argument of a call. Text is edited as text, unless it holds characters that only JSON's escapes would show. */
export function argumentField(name, value) {
  const isText = typeof value === "string" && !hidesText(value);
  const shown = isText ? value : json(value);
  const lines = shown.split("\n").length;
  const rows = lines + Math.floor(shown.length / 60);
  const control = h("textarea.code", { rows: Math.min(ROWS, rows), spellcheck: "false" }, shown);
  const size = rows > ROWS && `${count(lines)} lines, ${count(shown.length)} characters`;
  const hint = [typeof value === "string" && !isText && "as JSON", size].filter(Boolean).join(", ");
  const edited = () => control.value !== shown;
  const read = () => {
    try {
      if (!edited()) return value;
      return isText ? control.value : parse(control.value);
    } catch {
      control.focus();
      throw new Error(`The value of ${name} is not valid JSON. Put text in double quotes.`);
    }
  };
  return { name, edited, read, element: field(name, control, hint) };
}

/** A field of a flat JSON Schema. The server checks its value, and converts a number. */
export function formField(name, schema, required) {
  const [control, read] = formControl(schema);
  control.required = required && schema.type !== "boolean";
  return { name, read, element: field(String(schema.title ?? name), control, schema.description) };
}

function formControl(schema) {
  const one = schema.items ?? schema;
  const titled = (one.oneOf ?? one.anyOf ?? []).filter((choice) => choice?.const !== undefined);
  const choices = one.enum?.map((value) => ({ const: value })) ?? titled;
  if (schema.type === "boolean") {
    const box = h("input", { type: "checkbox", checked: schema.default === true });
    return [box, () => box.checked];
  }
  if (choices.length) {
    const multiple = schema.type === "array";
    const option = ({ const: value, title }, index) =>
      h("option", { value: index, selected: [schema.default].flat().includes(value) }, String(title ?? value));
    const select = h("select", { multiple }, !multiple && h("option", { value: "" }, "Choose…"), choices.map(option));
    const picked = () =>
      [...select.selectedOptions].filter(({ value }) => value).map(({ value }) => choices[value].const);
    return [select, () => (multiple ? picked() : picked()[0])];
  }
  const type = ["integer", "number"].includes(schema.type) ? "number" : "text";
  const input = h("input", { type, step: schema.type === "number" && "any", value: schema.default?.toString() });
  return [input, () => input.value || undefined];
}

export function field(label, control, hint) {
  control.id = newId();
  return h(
    "div.field",
    null,
    h("label.label", { for: control.id }, label, hint && h("small", null, ` (${hint})`)),
    control,
  );
}
