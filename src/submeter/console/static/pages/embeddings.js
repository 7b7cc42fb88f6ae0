import { list, post } from "../lib/api.js";
import { fill, h, saveLines } from "../lib/dom.js";
import { count, some } from "../lib/format.js";
import { link } from "../lib/visit.js";
import { codeButton } from "../ui/dialogs.js";
import { buildForm } from "../ui/form.js";
import { button, card, empty, failure, header, linkButton, meter, padded } from "../ui/parts.js";
import { openButton } from "../ui/pickers.js";
import { table } from "../ui/table.js";

const ABOUT = "Turn texts into vectors, and see which are alike.";
const COMPARED = 12;
const EXAMPLE = "Where is my new card?\nMy card has not arrived yet.\nWhat is the exchange rate today?";
const SETTINGS = {
  properties: {
    model: { type: "string" },
    truncate: {
      enum: ["NONE", "START", "END"],
      default: "NONE",
      description: "The side to cut from a text that is too long.",
    },
    dimensions: { type: "integer", nullable: true, description: "Only for a model whose vectors can be shortened." },
  },
};

export async function embeddingsPage(query) {
  const endpoints = (await list("/v1/models")).filter(({ kind }) => kind === "embedding");
  if (!endpoints.length) {
    const none = empty(
      "embeddings",
      "No embedding endpoint yet",
      "It needs a model of the kind `embedding`, on a cluster.",
      linkButton("See the catalogue", link("/catalogue")),
    );
    return [header("Embeddings", { about: ABOUT }), card(null, none)];
  }
  const names = endpoints.map(({ id }) => id);
  const settings = buildForm(SETTINGS, {
    values: { model: names.includes(query.model) ? query.model : names[0] },
    touches: { model: { label: "Endpoint", options: () => names }, dimensions: { placeholder: "All" } },
  });
  const editor = h("textarea", { id: "texts", rows: 9, value: EXAMPLE, required: true });
  const results = h(
    "div.stack",
    card("Vectors", empty("embeddings", "Nothing embedded yet", "Embeddings cost none of the daily allowance.")),
  );
  const texts = () => editor.value.split("\n").filter((line) => line.trim());
  const request = () => ({ path: "/v1/embeddings", body: { ...settings.given(), input: texts() } });
  const send = h("button.button.primary", "Embed");

  const onsubmit = async (event) => {
    event.preventDefault();
    if (send.ariaBusy) return;
    send.ariaBusy = "true";
    const { body } = request();
    const { max_inputs } = endpoints.find(({ id }) => id === body.model);
    fill(results, await embed(body, max_inputs, results).catch(failure));
    send.ariaBusy = null;
  };
  const work = padded(
    h("div.field", h("label", { for: "texts" }, "Texts, one to a line"), editor),
    h("div.row.spread", openButton("Open a text file", ".txt", editor, results), send),
  );
  return [
    header("Embeddings", { about: ABOUT, actions: codeButton(request) }),
    h("form.with-side", { onsubmit }, card(null, work), card(null, padded(settings.element))),
    results,
  ];
}

/** In as many calls as the endpoint needs. */
async function embed(body, size, progress) {
  const rows = [];
  let tokens = 0;
  do {
    const input = body.input.slice(rows.length, rows.length + size);
    const { data, usage } = await post("/v1/embeddings", { ...body, input, encoding_format: "base64" }).catch((error) => {
      throw rows.length
        ? new Error(`In the call that starts at text ${count(rows.length + 1)}: ${error.message}`)
        : error;
    });
    for (const { index, embedding } of data)
      rows.push({ index: rows.length, text: input[index], embedding: unpacked(embedding) });
    tokens += usage.prompt_tokens;
    fill(progress, meter("Texts embedded", rows.length, body.input.length, "texts"));
  } while (rows.length < body.input.length && progress.isConnected);
  const columns = [
    ["Text", (row) => `${row.index + 1}. ${row.text}`, "verbatim"],
    [
      "Vector",
      (row) =>
        h(
          "span.mono",
          `[${row.embedding
            .slice(0, 5)
            .map((value) => value.toFixed(4))
            .join(", ")}, …]`,
        ),
    ],
  ];
  const summary = h(
    "span.note",
    `${some(rows.length, "text")} · ${count(rows[0].embedding.length)} dimensions · ${some(tokens, "token")}`,
  );
  const save = button("Download JSONL", () => saveLines("vectors.jsonl", rows), { picture: "download" });
  return [rows.length > 1 && likenesses(rows), card("Vectors", table(rows, columns), [summary, save])];
}

/** Decimal numbers would be four times the bytes, and slow to write and to read. */
function unpacked(base64) {
  const characters = atob(base64);
  const bytes = new Uint8Array(characters.length).map((_, place) => characters.charCodeAt(place));
  return Array.from(new Float32Array(bytes.buffer));
}

function likenesses(all) {
  const rows = all.slice(0, COMPARED);
  const dot = (first, second) => first.reduce((total, value, index) => total + value * second[index], 0);
  const cell = ({ embedding: first }, { embedding: second }) => {
    const cosine = dot(first, second) / Math.sqrt(dot(first, first) * dot(second, second));
    const shown = h("span.likeness", cosine.toFixed(3));
    shown.style.setProperty("--share", `${Math.max(cosine, 0) * 45}%`);
    return shown;
  };
  const columns = [
    ["Text", (row) => `${row.index + 1}. ${row.text.slice(0, 80)}`],
    ...rows.map((other) => [`${other.index + 1}`, (row) => cell(row, other), "number"]),
  ];
  return card(
    `Cosine similarity${all.length > COMPARED ? ` of the first ${COMPARED}` : ""}`,
    h("div.matrix", table(rows, columns)),
  );
}
