import { ApiError, call, lines, list, open } from "../lib/api.js";
import { fill, h, save, saveLines } from "../lib/dom.js";
import { count, some } from "../lib/format.js";
import { debounced, go, path, visit } from "../lib/visit.js";
import { liveAllowance } from "../ui/allowance.js";
import { checkbox } from "../ui/controls.js";
import { codeButton } from "../ui/dialogs.js";
import { badge, button, card, empty, failure, header, meter, notice, padded } from "../ui/parts.js";
import { filePicker } from "../ui/pickers.js";
import { table } from "../ui/table.js";

const DATASETS = ".csv,.tsv,.txt,.jsonl,.ndjson,.parquet,.xlsx";
const SYNTAX = `PROMPT 'template' [AS name], …
[OPTIONS (name=value, …)
  [, METADATA]]
[USING endpoint, …]
[GIVEN column = ARRAY[…]
 | GIVEN SELECT * FROM dataset
   [WHERE …] [ORDER BY …]
   [LIMIT n]]`;

const quoted = (text, quote) =>
  quote === '"' && /^[a-z]\w*$/i.test(text) ? text : quote + text.replaceAll(quote, quote + quote) + quote;

function example(endpoint, dataset) {
  const template = dataset ? `Summarise: {${dataset.columns[0]}}` : "What is the capital of {country}?";
  const given = dataset ? `SELECT * FROM ${quoted(dataset.name, '"')} LIMIT 10` : "country = ARRAY['Italy', 'Norway']";
  const using = endpoint && `USING ${quoted(endpoint.id, '"')}`;
  return [`PROMPT ${quoted(template, "'")}`, "OPTIONS (max_new_tokens=32, temperature=0)", using, `GIVEN ${given}`]
    .filter(Boolean)
    .join("\n");
}

export async function promptPage(query) {
  const [endpoints, allowance, picker] = await Promise.all([
    list("/v1/models"),
    liveAllowance(),
    filePicker("dataset", { accept: DATASETS, none: "None, or as the query names it", chosen: query.dataset }),
  ]);
  const endpoint = endpoints.find(({ kind }) => kind === "chat");
  const editor = h("textarea.mono", { id: "query", rows: 7, spellcheck: "false" });
  const background = checkbox(false);
  const [about, cost, results] = [h("div.stack.tight"), h("div.stack"), h("div.stack")];
  const body = () => ({
    query: editor.value,
    ...(picker.read() && { dataset_file_id: picker.read() }),
    ...(background.read() && { background: true }),
  });
  let offered, running;

  const weigh = debounced(async (signal) => {
    const answer = call("POST", "/v1/prompt", { body: { ...body(), dry_run: true }, signal });
    const [figures, error] = await answer.then((figures) => [figures], (error) => [null, error]);
    if (signal.aborted) return;
    const again = error?.status !== 400 && button("Try again", edited, { kind: "small" });
    fill(cost, figures ? preflight(figures) : notice(error.message, "warn", again)).ariaBusy = null;
    start.disabled = !figures;
  }, 400);
  const edited = () => {
    [cost.ariaBusy, start.disabled] = ["true", true]; // Nothing runs before its figure has been shown.
    weigh();
  };
  const insert = (column) => {
    editor.setRangeText(`{${column.replaceAll("'", "''")}}`, editor.selectionStart, editor.selectionEnd, "end");
    editor.focus();
    edited();
  };
  const chose = () => {
    const dataset = picker.file()?.dataset;
    if (!editor.value || editor.value === offered) editor.value = offered = example(endpoint, dataset);
    const chip = (column) =>
      h(
        "button.chip.mono",
        { type: "button", title: "Put it in the query", onclick: () => insert(column) },
        `{${column}}`,
      );
    fill(
      about,
      dataset && [
        h("div.row", h("span.note", some(dataset.rows, "row")), dataset.columns.map(chip)),
        dataset.notes.map((note) => notice(note, "warn")),
      ],
    );
    edited();
  };
  const run = async () => {
    running = new AbortController();
    [start.hidden, stop.hidden] = [true, false];
    stop.focus();
    await runInto(results, body(), AbortSignal.any([running.signal, visit.signal]));
    const watched = document.activeElement === stop;
    [start.hidden, stop.hidden] = [false, true];
    if (watched) start.focus();
    allowance.refresh();
    weigh();
  };
  const [start, stop] = [
    button("Run", run, { kind: "primary" }),
    button("Stop", () => running.abort(), { kind: "danger" }),
  ];

  [stop.hidden, picker.input.id] = [true, "dataset"];
  picker.input.addEventListener("input", chose);
  editor.addEventListener("input", edited);
  fill(
    results,
    card(
      "Results",
      empty("prompt", "Nothing has run yet", "You get a row for each template, model and row of the dataset."),
    ),
  );
  fill(cost, notice("Working out the cost…", "quiet"));
  chose();
  const field = (id, label, ...content) => h("div.field", h("label", { for: id }, label), content);
  const work = padded(
    field("dataset", "Dataset", picker.element),
    about,
    field("query", "Query", editor),
    cost,
    h("div.row.spread", h("label.check", background.element, "Run as a batch, so that I can leave"), start, stop),
  );
  return [
    header("PROMPT", {
      about: "Run templates over the rows of a spreadsheet.",
      actions: codeButton(() => ({ path: "/v1/prompt", body: body() })),
    }),
    h(
      "div.with-side",
      card(null, work),
      h("div.stack", allowance, card("Syntax", padded(h("div.mono.verbatim", SYNTAX)))),
    ),
    results,
  ];
}

function preflight({ arithmetic, expected_tokens, replies, fits, quota }) {
  const left =
    quota.limit === null
      ? "You have no daily limit."
      : `${count(quota.remaining)} are left today, so it ${fits ? "fits" : "does not fit"}.`;
  return notice(
    `${arithmetic} = ${count(expected_tokens)} tokens at most, for ${some(replies, "reply", "replies")}. ${left}`,
    fits ? "good" : "warn",
  );
}

/** Rows that came before a failure have been paid for, so they stay. */
async function runInto(results, body, signal) {
  const [rows, status, shown] = [[], h("div.padded.stack", "Waiting for the first row…"), h("div")];
  const csv = async () => save("results.csv", await (await open("POST", "/v1/prompt/csv", { body: { rows } })).blob());
  const downloads = [
    button("Download CSV", csv, { picture: "download" }),
    button("Download JSONL", () => saveLines("results.jsonl", rows), { picture: "download" }),
  ];
  let [trouble, drawnAt] = [null, 0];
  fill(results, card("Results", [status, shown], downloads));
  for (const each of downloads) each.disabled = true;
  try {
    const response = await open("POST", "/v1/prompt", { body: { ...body, stream: true }, signal });
    if (response.status === 202) return go(path`/batches/${(await response.json()).batch.id}`);
    const total = Number(response.headers.get("x-total-rows"));
    for await (const line of lines(response)) {
      rows.push(JSON.parse(line));
      fill(status, meter("Rows answered", rows.length, total, "rows"));
      if (performance.now() - drawnAt < 500) continue;
      fill(shown, resultsTable(rows));
      drawnAt = performance.now();
    }
    if (rows.length < total)
      throw new ApiError({
        message: `The server stopped after ${count(rows.length)} of ${count(total)} rows. Try again.`,
      });
  } catch (error) {
    trouble = signal.aborted ? notice(`Stopped after ${some(rows.length, "row")}.`, "quiet") : failure(error);
  }
  fill(status, trouble);
  fill(
    shown,
    rows.length ? resultsTable(rows) : !trouble && empty("prompt", "No rows", "The query selects none of the dataset."),
  );
  for (const each of downloads) each.disabled = !rows.length;
}

export function resultsTable(rows) {
  const varies = (field) => rows.some((row) => row[field] !== rows[0][field]);
  const given = Object.keys(rows[0].given ?? {}).map((name) => [name, (row) => row.given?.[name], "verbatim"]);
  const ending = (row) =>
    h(
      "div.row",
      badge(row.finish_reason, row.finish_reason === "stop" ? "quiet" : "warn"),
      row.cached && badge("Cache hit", "good"),
    );
  return table(rows, [
    ["Row", (row) => row.sample_index + 1],
    ...given,
    varies("template") && ["Template", (row) => row.template, "verbatim"],
    ["Model", (row) => row.model, "unbroken"],
    ["Prompt", (row) => row.prompt, "verbatim"],
    ["Response", (row) => (row.error ? h("span.muted", row.error) : row.response), "verbatim"],
    ["Ended", ending],
    ["Tokens", (row) => count(row.tokens), "number"],
  ]);
}
