import { call, upload } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { bytes, moment, some } from "../lib/format.js";
import { link, path } from "../lib/visit.js";
import { ask, confirmDelete } from "../ui/dialogs.js";
import { buildForm } from "../ui/form.js";
import { addButton, badge, empty, header, rowButton, twoLines } from "../ui/parts.js";
import { listing } from "../ui/table.js";

const UPLOAD = { required: ["file"], properties: { file: { format: "binary" }, purpose: { default: "dataset" } } };
const PURPOSES = [
  ["dataset", "A dataset for PROMPT: CSV, TSV, JSONL, Parquet or xlsx"],
  ["fine-tune", "Examples for fine-tuning: JSONL"],
  ["batch", "Requests for a batch: JSONL"],
  ["user_data", "Anything else"],
];
const USES = {
  dataset: ["Query", (id) => link("/prompt", { dataset: id })],
  "fine-tune": ["Tune", (id) => link("/tuning", { create: id })],
  batch: ["Run", (id) => link("/batches", { create: id })],
};

export const contentOf = (id) => path`/v1/files/${id}/content`;

export async function filesPage() {
  const actions = ({ id, filename, purpose }) => {
    const anchor = (text, attributes) => h("a.button", { ...attributes, "aria-label": `${text} ${filename}` }, text);
    const remove = () =>
      confirmDelete("file", filename, "It cannot be brought back.", () => call("DELETE", path`/v1/files/${id}`));
    return [
      USES[purpose] && anchor(USES[purpose][0], { href: USES[purpose][1](id) }),
      anchor("Download", { href: contentOf(id), download: "" }),
      rowButton("Delete", filename, remove, "danger"),
    ];
  };
  const size = ({ bytes: size, dataset }) =>
    twoLines(bytes(size), dataset && `${some(dataset.rows, "row")}, ${some(dataset.columns.length, "column")}`);
  const columns = [
    [
      "Name",
      (file) =>
        twoLines(h("span.name.verbatim", file.filename), [h("div.mono", file.id), file.dataset?.notes.join(" ")]),
    ],
    ["Purpose", (file) => badge(file.purpose)],
    ["Size", size, "unbroken"],
    [
      "Uploaded",
      (file) => twoLines(moment(file.created_at), file.expires_at && `Expires ${moment(file.expires_at)}`),
      "unbroken",
    ],
    ["", actions],
  ];
  return [
    header("Files", {
      about: "Datasets, training examples, and what batches read and write.",
      actions: addButton("Upload a file", uploadFile, "upload"),
    }),
    await listing("/v1/files", {
      columns,
      whenEmpty: empty(
        "files",
        "No files yet",
        "Upload a spreadsheet to prompt over, examples to tune on, or requests for a batch.",
      ),
    }),
  ];
}

function uploadFile() {
  const form = buildForm(UPLOAD, { touches: { purpose: { options: () => PURPOSES } } });
  return ask("Upload a file", {
    form,
    action: "Upload",
    submit: (fields) => upload("/v1/files", fields),
    done: "Uploaded the file.",
  });
}
