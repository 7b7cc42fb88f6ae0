import { get, lines, open, post } from "../lib/api.js";
import { h, prose } from "../lib/dom.js";
import { count, moment } from "../lib/format.js";
import { bodySchema } from "../lib/openapi.js";
import { go, link, path, visit } from "../lib/visit.js";
import { ask } from "../ui/dialogs.js";
import { buildForm } from "../ui/form.js";
import { live } from "../ui/live.js";
import {
  addButton,
  button,
  card,
  download,
  empty,
  facts,
  header,
  meter,
  notice,
  padded,
  state,
  tiles,
} from "../ui/parts.js";
import { filePicker } from "../ui/pickers.js";
import { listing, table } from "../ui/table.js";
import { contentOf } from "./files.js";
import { resultsTable } from "./prompt.js";

const PREVIEWED = 20;
const LINE = '`{"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": {…}}`';

const ended = (batch) => ["completed", "failed", "expired", "cancelled"].includes(batch.status);
const status = (batch) => state(batch.reason ? "paused" : batch.status);
const progress = ({ request_counts: { total, completed, failed } }) =>
  meter("Lines done", completed + failed, total, "lines");
const source = (batch) => (batch.input_file_id ? batch.endpoint : "/v1/prompt");

export async function batchesPage(query) {
  const columns = [
    ["Batch", ({ id }) => h("a.mono", { href: link(path`/batches/${id}`) }, id)],
    ["State", status],
    ["Progress", progress],
    ["Failed", (batch) => count(batch.request_counts.failed), "number"],
    ["Route", source],
    ["Created", (batch) => moment(batch.created_at), "unbroken"],
  ];
  const whenEmpty = empty(
    "batches",
    "No batches yet",
    "A batch is a file of requests, answered when there is spare capacity.",
  );
  const batches = await listing("/v1/batches", {
    columns,
    whenEmpty,
    everyMs: ({ data }) => (data.every(ended) ? 15_000 : 2000),
  });
  if (query.create) createBatch(query.create);
  return [
    header("Batches", {
      about: "Many requests at once, behind live traffic.",
      actions: addButton("Create batch", () => createBatch()),
    }),
    batches,
  ];
}

async function createBatch(chosen) {
  const [schema, picker] = await Promise.all([bodySchema("post", "/v1/batches"), filePicker("batch", { chosen })]);
  const touches = {
    metadata: false,
    input_file_id: { label: "Requests", hint: `JSONL, with lines like ${LINE}`, control: () => picker },
    endpoint: { label: "Route", hint: "The `url` of every line." },
    output_expires_after: { advanced: true },
  };
  const form = buildForm(schema, { touches });
  return ask("Create batch", {
    form,
    submit: () => post("/v1/batches", form.given()),
    then: ({ id }) => go(path`/batches/${id}`),
  });
}

export function batchPage(_, id) {
  const load = async () => {
    const batch = await get(path`/v1/batches/${id}`);
    const [answers, failures] = await Promise.all([batch.output_file_id, batch.error_file_id].map(firstLines));
    return { batch, answers, failures };
  };
  return live(load, drawBatch, ({ batch }) => (ended(batch) ? null : 1000));
}

/** A file may be large, so reading stops early. It may also have been deleted. */
async function firstLines(fileId) {
  const [rows, enough] = [[], new AbortController()];
  if (!fileId) return rows;
  try {
    const response = await open("GET", contentOf(fileId), { signal: AbortSignal.any([enough.signal, visit.signal]) });
    for await (const line of lines(response)) if (rows.push(JSON.parse(line)) === PREVIEWED) break;
  } catch (error) {
    if (error.status !== 404) throw error;
  }
  enough.abort();
  return rows;
}

function drawBatch({ batch, answers, failures }) {
  const cancel = () =>
    ask("Cancel this batch?", {
      about: "What has been answered can still be downloaded.",
      action: "Cancel the batch",
      danger: true,
      submit: () => post(path`/v1/batches/${batch.id}/cancel`),
    });
  const { completed, failed } = batch.request_counts;
  const csv = download("Download CSV", path`/v1/batches/${batch.id}/csv`, `${batch.id}.csv`);
  const faults = [
    ["Line", (fault) => fault.line],
    ["Fault", (fault) => prose(fault.message)],
  ];
  return [
    header(batch.input_file_id ? "Batch of requests" : "Batch of a PROMPT query", {
      about: batch.id,
      back: ["Batches", "/batches"],
      status: status(batch),
      actions: !ended(batch) && button("Cancel batch", cancel, { kind: "danger" }),
    }),
    [batch.reason, batch.warning].filter(Boolean).map((text) => notice(text, "warn")),
    batch.errors && card("The file was refused, and nothing ran", table(batch.errors.data, faults)),
    tiles(
      ["Answered", count(completed), progress(batch)],
      ["Failed", count(failed)],
      ["Tokens in", count(batch.usage.input_tokens)],
      ["Tokens out", count(batch.usage.output_tokens)],
    ),
    card(
      "Details",
      padded(
        facts(
          ["Route", source(batch)],
          ["Window", batch.completion_window],
          ["Created", moment(batch.created_at)],
          ended(batch) ? ["Ended", moment(batch[`${batch.status}_at`])] : ["Expires", moment(batch.expires_at)],
        ),
      ),
    ),
    preview("Answers", answers, batch.output_file_id, !batch.input_file_id && csv),
    preview("Failed lines", failures, batch.error_file_id),
  ];
}

function preview(title, rows, fileId, csv) {
  if (!rows.length) return null;
  const said = ({ error, response }) => {
    const { choices, data, error: refusal } = response?.body ?? {};
    return (
      (error ?? refusal)?.message ??
      choices?.[0].message?.content ??
      choices?.[0].text ??
      (data && `Vectors: ${data.length}`)
    );
  };
  const columns = [
    ["Custom ID", (row) => row.custom_id],
    ["Status", (row) => row.response?.status_code],
    ["Answer", said, "verbatim"],
  ];
  const shown = "custom_id" in rows[0] ? table(rows, columns) : resultsTable(rows);
  return card(title, shown, [
    rows.length === PREVIEWED && h("span.note", `The first ${PREVIEWED}`),
    csv,
    download("Download JSONL", contentOf(fileId)),
  ]);
}
