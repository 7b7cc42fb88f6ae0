import { attempt, session } from "../lib/api.js";
import { fill, h, prose } from "../lib/dom.js";
import { exact, words } from "../lib/format.js";
import { openapi } from "../lib/openapi.js";
import { visit } from "../lib/visit.js";
import { ask } from "../ui/dialogs.js";
import { buildForm } from "../ui/form.js";
import { badge, card, download, empty, failure, header, twoLines } from "../ui/parts.js";
import { table } from "../ui/table.js";

const TONES = { get: "busy", post: "good", patch: "warn", delete: "bad" };
const MAX_DEPTH = 2;
const SHOWN_CHARACTERS = 100_000;

export async function referencePage() {
  const { info, paths } = await openapi();
  const operations = Object.entries(paths).flatMap(([path, methods]) =>
    Object.entries(methods).map(([method, rest]) => ({ path, method, ...rest })),
  );
  const entries = new Map(operations.map((operation) => [operation, entry(operation)]));
  const shown = h("div.stack");
  const topic = ({ path, tags = ["other"] }) =>
    words(tags[0] === "v1" ? path.split("/")[2] : tags[0]) + (path.startsWith("/admin") ? " (admin)" : "");
  const rank = (title) => (title === "Chat" ? 0 : title.endsWith("(admin)") ? 2 : 1);
  const narrow = () => {
    const found = operations.filter(({ method, path, summary }) =>
      `${method} ${path} ${summary}`.toLowerCase().includes(search.value.trim().toLowerCase()),
    );
    const cards = [...Map.groupBy(found, topic)]
      .sort(([a], [b]) => rank(a) - rank(b) || a.localeCompare(b))
      .map(([title, members]) =>
        card(
          title,
          members.map((each) => entries.get(each)),
        ),
      );
    fill(shown, cards.length ? cards : card(null, empty("search", "Nothing matches", "Try part of a path.")));
  };
  const search = h("input", {
    type: "search",
    placeholder: "Search routes",
    "aria-label": "Search routes",
    oninput: narrow,
  });
  narrow();
  const about =
    `Version ${info.version}. OpenAI's SDK takes \`${location.origin}/v1\` as its base URL. ` +
    "Send a key as `Authorization: Bearer KEY`.";
  return [
    header("API reference", { about, actions: [search, download("openapi.json", "/openapi.json", "openapi.json")] }),
    shown,
  ];
}

function entry(operation) {
  const { method, path, summary } = operation;
  const title = h("summary", badge(method.toUpperCase(), TONES[method]), h("span.mono", path), h("span.note", summary));
  const element = h("details.operation", title);
  element.addEventListener("toggle", () => element.append(explanation(operation)), { once: true });
  return element;
}

function explanation(operation) {
  const { description, parameters = [], requestBody } = operation;
  const body = Object.values(requestBody?.content ?? {})[0]?.schema;
  const rows = [
    ...parameters.map((each) => ({ ...each, schema: { description: each.description, ...each.schema } })),
    ...fieldsOf(body),
  ];
  const columns = [
    ["Name", (row) => [h("span.mono", row.name), row.required ? h("div.note", "Required") : null], "unbroken"],
    ["In", (row) => row.in],
    ["Type", (row) => twoLines(typeOf(row.schema), rangeOf(row.schema))],
    [
      "Default",
      (row) => (row.schema.default == null ? null : h("span.mono.verbatim", JSON.stringify(row.schema.default))),
    ],
    rows.some((row) => row.schema.description) && [
      "Meaning",
      (row) => row.schema.description && prose(row.schema.description),
    ],
  ];
  return h(
    "div.padded.stack",
    description && h("p", prose(description)),
    table(rows, columns, h("p.muted", "It takes no parameters.")),
    session && trial(operation, body),
  );
}

function fieldsOf(schema, prefix = "", depth = 0) {
  return Object.entries(depth > MAX_DEPTH ? {} : (schema?.properties ?? {})).flatMap(([name, inner]) => [
    { name: prefix + name, in: "body", required: schema.required?.includes(name), schema: inner },
    ...fieldsOf(inner, `${prefix}${name}.`, depth + 1),
    ...fieldsOf(inner.items, `${prefix}${name}[].`, depth + 1),
  ]);
}

function typeOf(schema) {
  if (schema.anyOf) return schema.anyOf.map(typeOf).join(" or ");
  if (schema.enum || schema.const) return (schema.enum ?? [schema.const]).join(" | ");
  return schema.items ? `list of ${typeOf(schema.items)}` : (schema.format ?? schema.type ?? "any");
}

function rangeOf({ minimum, maximum }) {
  return minimum != null && (maximum == null ? `From ${exact(minimum)}` : `${exact(minimum)} to ${exact(maximum)}`);
}

/** Sends the call as the signed-in user, so that a route with no page of its own can be used too. */
function trial({ method, path, parameters = [], requestBody }, body) {
  if (requestBody && !requestBody.content["application/json"]) return null;
  const sent = parameters.filter((each) => ["path", "query"].includes(each.in));
  const schema = {
    required: sent.filter((each) => each.required).map(({ name }) => name),
    properties: Object.fromEntries(sent.map(({ name }) => [name, { type: "string", nullable: true }])),
  };
  const form = buildForm(schema, { touches: Object.fromEntries(sent.map(({ name }) => [name, { label: name }])) });
  const skeleton = JSON.stringify(Object.fromEntries((body?.required ?? []).map((name) => [name, ""])), null, 2);
  const editor = body && h("textarea.mono", { rows: 5, "aria-label": "Body", spellcheck: "false", value: skeleton });
  const answer = h("div.stack.tight", { role: "status" });
  const send = async () => {
    const values = form.read();
    const filled = path.replace(/\{(\w+)\}/g, (_, name) => encodeURIComponent(values[name]));
    const query = Object.fromEntries(
      sent.filter((each) => each.in === "query").map(({ name }) => [name, values[name]]),
    );
    const response = await attempt(method.toUpperCase(), filled, {
      query,
      body: editor && JSON.parse(editor.value),
      signal: visit.signal,
    });
    const json = response.headers.get("content-type")?.startsWith("application/json");
    const text = json ? JSON.stringify(await response.json(), null, 2) : await response.text();
    fill(
      answer,
      h("div", badge(response.status, response.ok ? "good" : "bad")),
      h("pre", { tabindex: 0 }, text.slice(0, SHOWN_CHARACTERS)),
    );
  };
  const onsubmit = (event) => {
    event.preventDefault();
    if (method === "delete")
      ask("Send this DELETE?", {
        about: "What it deletes cannot be brought back.",
        action: "Delete",
        danger: true,
        submit: send,
      });
    else send().catch((error) => fill(answer, failure(error)));
  };
  return h(
    "form.stack.tight",
    { onsubmit },
    h("h3", "Try it"),
    form.element,
    editor,
    h("div", h("button.button", "Send")),
    answer,
  );
}
