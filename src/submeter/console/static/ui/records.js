// Creates, edits, shows and deletes any kind of record, by what the API says of its fields.

import { call, can, post } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { moment, plain, words } from "../lib/format.js";
import { bodySchema } from "../lib/openapi.js";
import { go, link, path } from "../lib/visit.js";
import { ask, confirmDelete } from "./dialogs.js";
import { buildForm } from "./form.js";
import { button, facts } from "./parts.js";

/** What a record keeps for life. */
const FIXED = { name: false, tenant: false, type: false };

export const schemaOf = (noun) => bodySchema("post", `/admin/${noun}s`);
export const pageOf = (noun, record) => [
  path`/${noun}s/${record.name}`,
  { tenant: can("operator") ? record.tenant : null },
];
export const linkTo = (noun, record) => h("a.name", { href: link(...pageOf(noun, record)) }, record.name);
export const ownerColumn = () =>
  can("operator") && ["Tenant", (record) => record.tenant ?? h("span.muted", "Operator")];

function write(method, noun, record, body) {
  return call(method, path`/admin/${noun}s/${record.name}`, { body, query: { tenant: record.tenant } });
}

/** `preview` is given the form, and answers an `element` that goes under it and an `update` for each change. */
export async function createRecord(
  noun,
  { values, touches, preview, then = (record) => go(...pageOf(noun, record)) } = {},
) {
  const schema = await schemaOf(noun);
  const form = buildForm(schema, { values, touches, onchange: () => more?.update() });
  const more = preview?.(form);
  const submit = () => post(`/admin/${noun}s`, form.given());
  return ask(`Create ${noun}`, {
    about: schema.description,
    form,
    more: more?.element,
    submit,
    done: `Created the ${noun}.`,
    then,
  });
}

/** `only` names the fields to show. `complete` may add to the edits. */
export async function editRecord(noun, record, { touches, preview, only, complete = (edits) => edits } = {}) {
  const schema = await schemaOf(noun);
  const others = only ? Object.keys(schema.properties).filter((name) => !only.includes(name)) : [];
  const left = { ...FIXED, ...Object.fromEntries(others.map((name) => [name, false])) };
  const form = buildForm(schema, { values: record, touches: { ...touches, ...left }, onchange: () => more?.update() });
  const more = preview?.(form);
  const submit = (values) => write("PATCH", noun, record, complete(form.edits(), values));
  form.wide ||= Boolean(only || preview);
  return ask(`Edit ${record.name}`, {
    form,
    more: more?.element,
    action: "Save",
    submit,
    done: `Saved ${record.name}.`,
  });
}

export function deleteRecord(noun, record, about, then) {
  return confirmDelete(noun, record.name, about, () => write("DELETE", noun, record), then);
}

/** For a record's own page, which is left afterwards. */
export function deleteButton(noun, record, about) {
  return button("Delete", () => deleteRecord(noun, record, about, () => go(`/${noun}s`)), { kind: "danger" });
}

/** Every field of the schema that is set. `shown` replaces a field's value, or with false leaves it out. */
export function recordFacts(schema, record, shown = {}) {
  const names = Object.keys(schema.properties).filter(
    (name) => name !== "name" && (shown[name] ?? record[name] ?? null) !== null && shown[name] !== false,
  );
  return facts(...names.map((name) => [words(name), shown[name] ?? plain(record[name])]), [
    "Created",
    moment(record.created_at),
  ]);
}
