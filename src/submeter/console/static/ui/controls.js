// The control for each kind of value. A control is an `element` and a `read`, which gives null for nothing.
// None of them judges a value: what is not plainly a number goes as it was typed, and the server says what is wrong.

import { fill, h, newId } from "../lib/dom.js";
import { words } from "../lib/format.js";
import { debounced } from "../lib/visit.js";
import { button } from "./parts.js";

const NUMBERS = { integer: /^-?\d{1,15}$/, number: /^-?\d*\.?\d+(e-?\d{1,2})?$/i };
const LONG_TEXT = 10_000;

export function controlFor(schema, value, touch) {
  const kinds = (schema.anyOf ?? [schema]).map((kind) => kind.type);
  const entry =
    Object.values(schema.patternProperties ?? {})[0] ??
    (schema.additionalProperties?.type && schema.additionalProperties);
  if (touch.control) return touch.control(value);
  if (touch.suggest) return suggesting(value, touch.suggest);
  if (touch.options || schema.enum) return choice(schema, value, touch);
  if (schema.type === "boolean") return checkbox(value);
  if (schema.format === "date-time") return dateAndTime(value);
  if (schema.format === "binary") return file();
  if (schema.items?.enum) return several(schema.items.enum, value ?? []);
  if (schema.items?.type === "string") return oneToALine(value);
  if (entry) return pairs(entry, value ?? {}, touch.names ?? []);
  if (schema.maxLength > LONG_TEXT) return longText(value);
  return kinds.some((kind) => kind === "string" || NUMBERS[kind]) ? text(schema, value) : json(value);
}

function text(schema, value) {
  const element = h("input", {
    value: value ?? "",
    autocomplete: "off",
    spellcheck: "false",
    inputmode: NUMBERS[schema.type] && "decimal",
  });
  const read = () => {
    const typed = element.value.trim();
    return NUMBERS[schema.type]?.test(typed) ? Number(typed) : typed || null;
  };
  return { element, read };
}

function longText(value) {
  const element = h("textarea", { rows: 3, value: value ?? "" });
  return { element, read: () => (element.value.trim() ? element.value : null), wide: true };
}

function oneToALine(value) {
  const { element } = longText(value?.join("\n"));
  element.placeholder = "One to a line";
  return { element, read: () => (element.value ? element.value.split("\n").filter(Boolean) : null), wide: true };
}

function json(value) {
  const { element, read } = longText(value == null ? "" : JSON.stringify(value));
  element.placeholder = "JSON";
  const parsed = () => {
    try {
      return JSON.parse(read());
    } catch {
      return read();
    }
  };
  return { element, read: parsed, wide: true };
}

export function checkbox(value) {
  const element = h("input", { type: "checkbox", checked: Boolean(value) });
  return { element, read: () => element.checked };
}

function file() {
  const element = h("input", { type: "file" });
  return { element, read: () => element.files[0] ?? null, wide: true };
}

function dateAndTime() {
  const element = h("input", { type: "datetime-local", max: "9999-12-31T23:59" });
  return { element, read: () => (element.value ? new Date(element.value).toISOString() : null) };
}

/** An option is a value, or a value and its text. `touch.options` may depend on the form's other values. */
function choice(schema, value, touch) {
  const element = h("select");
  let offered;
  const update = (values) => {
    const given = touch.options?.(values) ?? schema.enum;
    if (offered === JSON.stringify(given)) return;
    const options = [...(schema.nullable ? [["", touch.none ?? "None"]] : []), ...given.map((each) => [each].flat())];
    const chosen = element.value || value;
    if (value && !options.some(([each]) => each === value)) options.push([value]);
    fill(
      element,
      options.map(([each, label]) => h("option", { value: each, selected: each === chosen }, label ?? each)),
    );
    offered = JSON.stringify(given);
  };
  return { element, read: () => (offered ? element.value : value) || null, update };
}

/** For names of which there may be thousands: `suggest` asks the server for the few that match. */
export function suggesting(value, suggest) {
  const options = h("datalist", { id: newId() });
  const offer = debounced(async (signal) => {
    const names = await suggest(input.value.trim(), signal).catch(() => []); // The name can still be typed.
    if (!signal.aborted)
      fill(
        options,
        names.map((name) => h("option", { value: name })),
      );
  }, 150);
  const input = h("input", {
    value: value ?? "",
    list: options.id,
    autocomplete: "off",
    oninput: offer,
    onfocus: offer,
  });
  return { element: h("div", input, options), input, read: () => input.value.trim() || null };
}

function several(options, value) {
  const boxes = options.map((each) => checkbox(value.includes(each)));
  const element = h(
    "div.row.choices",
    { role: "group" },
    boxes.map((box, index) => h("label.check", box.element, words(options[index]))),
  );
  return { element, read: () => options.filter((_, index) => boxes[index].read()) };
}

/** Names with a value each. `names` are offered even if they have no value yet. */
function pairs(schema, value, names) {
  const [rows, shown] = [new Set(), h("div.stack.tight")];
  const add = (name = "") => {
    const row = [text({}, name), controlFor(schema, value[name], {})];
    const remove = () => {
      rows.delete(row);
      line.remove();
      another.focus();
    };
    const line = h(
      "div.pair",
      row.map((control) => control.element),
      button(null, remove, { kind: "plain", picture: "close", label: `Remove ${name}` }),
    );
    Object.assign(row[0].element, { ariaLabel: name ? `Name of ${name}` : "Entry's name", placeholder: "Name" });
    Object.assign(row[1].element, { ariaLabel: name ? `Value of ${name}` : "Entry's value", placeholder: "Not set" });
    row[1].update?.();
    rows.add(row);
    shown.append(line);
    return row[0].element;
  };
  const another = button("Add", () => add().focus(), { kind: "small", picture: "add" });
  const given = () =>
    [...rows].map((row) => row.map((control) => control.read())).filter(([name, each]) => name && each != null);
  for (const name of new Set([...Object.keys(value), ...names])) add(name);
  return {
    element: h("div.stack.tight", { role: "group" }, shown, h("div", another)),
    read: () => Object.fromEntries(given()),
    wide: true,
  };
}
