// A form for any JSON schema of an object.
//
// `touches` adds to a field, by its dotted path: `label`, `hint`, `placeholder`, `options` and `none`, `suggest`,
// `control`, `when` (whether it applies, given the form's values) and `advanced`. `false` leaves the field out.

import { h, newId, prose } from "../lib/dom.js";
import { words } from "../lib/format.js";
import { checkbox, controlFor } from "./controls.js";

const same = (first, second) => JSON.stringify(first ?? null) === JSON.stringify(second ?? null);

export function buildForm(schema, { values = {}, touches = {}, onchange } = {}) {
  const root = group(schema, values, touches, "");
  // One at a time, since a field may depend on those before it.
  const settle = () => root.fields.forEach((field) => field.update(root.read()));
  const element = h("div.stack", root.element);
  element.addEventListener("input", (event) => {
    event.target.ariaInvalid = null;
    settle();
    onchange?.();
  });
  settle();
  const first = root.read();
  const differing = (from) =>
    Object.fromEntries(Object.entries(root.read()).filter(([name, value]) => !same(value, from(name))));
  return {
    element,
    wide: root.fields.length > 4,
    read: root.read,
    /** What is not the default. */
    given: () => differing((name) => schema.properties[name].default),
    /** What the user changed, so that saving never undoes someone else's edit of another field. */
    edits: () => differing((name) => first[name]),
    blame(param) {
      const input = param && element.querySelector(`[name="${CSS.escape(param)}"]`);
      if (!input) return;
      input.closest("details")?.setAttribute("open", "");
      input.ariaInvalid = "true";
      input.focus();
    },
  };
}

function group(schema, values, touches, prefix) {
  const fields = Object.entries(schema.properties)
    .filter(([name]) => touches[prefix + name] !== false)
    .map(([name, inner]) => {
      const [path, value] = [prefix + name, name in values ? values[name] : inner.default];
      const touch = { label: words(name), hint: inner.description, ...touches[path] };
      const made = inner.properties
        ? section(inner, value, touch, touches, path)
        : field(inner, value, touch, path, schema.required?.includes(name));
      const update = (all) => {
        made.update?.(all);
        made.element.hidden = Boolean(touch.when) && !touch.when(all);
        for (const input of made.element.querySelectorAll("[data-required]"))
          input.required = !input.closest("[hidden]");
      };
      const read = () => {
        const now = made.element.hidden ? (inner.default ?? null) : made.read();
        return now === null && inner.nullable ? null : (now ?? inner.default);
      };
      return { name, element: made.element, advanced: touch.advanced, update, read };
    });
  const grid = (advanced) =>
    h(
      "div.fields",
      fields.filter((each) => Boolean(each.advanced) === advanced).map((each) => each.element),
    );
  return {
    fields,
    element: [
      grid(false),
      fields.some((each) => each.advanced) && h("details", h("summary", "More settings"), grid(true)),
    ],
    read: () => Object.fromEntries(fields.map((each) => [each.name, each.read()])),
  };
}

function field(schema, value, touch, path, required) {
  const control = controlFor(schema, value, touch);
  const [input, id] = [control.input ?? control.element, newId()];
  const label = h("label", { for: id, id: `${id}-label` }, touch.label);
  const hint = touch.hint && h("p.note", { id: `${id}-hint` }, prose(friendly(touch.hint)));
  const attributes = {
    id,
    name: path,
    "aria-labelledby": label.id,
    "aria-describedby": hint && hint.id,
    placeholder: touch.placeholder,
    "data-required": required && "yes",
  };
  for (const [name, each] of Object.entries(attributes)) if (each) input.setAttribute(name, each);
  const parts = input.type === "checkbox" ? h("div.check", control.element, label) : [label, control.element];
  return { ...control, element: h(control.wide ? "div.field.wide" : "div.field", parts, hint || null) };
}

/** An object inside the record. One that may be null has a switch. */
function section(schema, value, touch, touches, path) {
  const inner = group(schema, value ?? {}, touches, `${path}.`);
  const toggle = checkbox(value || !schema.nullable);
  const body = h("div.stack", inner.element);
  const legend = h("legend", schema.nullable ? h("label.check", toggle.element, touch.label) : touch.label);
  toggle.element.name = path;
  return {
    element: h("fieldset.wide", legend, touch.hint ? h("p.note", prose(friendly(touch.hint))) : null, body),
    read: () => (toggle.read() ? inner.read() : null),
    update(all) {
      body.hidden = !toggle.read();
      for (const each of inner.fields) each.update(all);
    },
  };
}

/** The descriptions are written for YAML too, where an example has braces and nothing is `null`. */
function friendly(hint) {
  return hint.replace(/, such as \{.*\}/, "").replace("; null for", "; empty for");
}
