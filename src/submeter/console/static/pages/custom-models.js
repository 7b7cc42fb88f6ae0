import { call, can, upload } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { decimal, moment, percent, words } from "../lib/format.js";
import { address, link, path } from "../lib/visit.js";
import { ask, confirmDelete, tell } from "../ui/dialogs.js";
import { buildForm } from "../ui/form.js";
import { button, download, empty, header, linkButton, rowButton, twoLines } from "../ui/parts.js";
import { ownerColumn } from "../ui/records.js";
import { listing } from "../ui/table.js";
import { deploy } from "./endpoints.js";
import { tunableModels } from "./tuning.js";

const FILES = ["adapter_config.json", "adapter_model.safetensors"];
const IMPORT = {
  required: ["model", "config", "weights"],
  properties: {
    model: {},
    config: { format: "binary" },
    weights: { format: "binary" },
    suffix: { type: "string", default: "custom" },
  },
};

export async function customModelsPage() {
  const name = (model) =>
    model.job && (model.tenant === null || !can("operator"))
      ? h("a.name", { href: link(path`/tuning/${model.job}`) }, model.name)
      : h("span.name", model.name);
  const columns = [
    ["Name", (model) => twoLines(name(model), `On version ${model.base_version} of ${model.base_model}`)],
    ownerColumn(),
    ["Method", (model) => words(model.method), "unbroken"],
    ["Validation loss", (model) => decimal(model.metrics.valid_loss), "number"],
    ["Accuracy", (model) => percent(model.metrics.valid_mean_token_accuracy), "number"],
    ["Created", (model) => moment(model.created_at), "unbroken"],
    ["", actions],
  ];
  const none = empty(
    "custom-models",
    "No custom models yet",
    "Fine-tune a base model, or import an adapter that PEFT saved.",
    linkButton("Go to fine-tuning", link("/tuning")),
  );
  return [
    header("Custom models", {
      about: "Adapters on a base model. Each version stays as it is.",
      actions: button("Import adapter", importModel, { picture: "upload" }),
    }),
    await listing("/v1/custom-models", { title: "All custom models", columns, whenEmpty: none, search: "models" }),
  ];
}

function actions(model) {
  const [place, query] = [path`/v1/custom-models/${model.name}`, { tenant: model.tenant }];
  const files = () => [
    h("p.muted", "PEFT loads these two from one folder."),
    FILES.map((file) => download(file, address(`${place}/files/${file}`, query), file)),
  ];
  const remove = () =>
    confirmDelete("model", model.name, "Its files go with it. Export them first if you may want it back.", () =>
      call("DELETE", place, { query }),
    );
  return [
    can("manager") && rowButton("Deploy", model.name, () => deploy(model)),
    rowButton("Export", model.name, () => tell(`Export ${model.name}`, files(), null)),
    can("manager") && rowButton("Delete", model.name, remove, "danger"),
  ];
}

async function importModel() {
  const names = (await tunableModels()).map(({ name }) => name);
  const form = buildForm(IMPORT, {
    touches: {
      model: { label: "Base model", options: () => names },
      config: { label: FILES[0] },
      weights: { label: FILES[1] },
    },
  });
  const submit = (fields) => upload("/v1/custom-models", fields);
  return ask("Import adapter", {
    about: "LoRA or IA3, as PEFT saves it.",
    form,
    action: "Import",
    submit,
    done: "Imported the adapter.",
  });
}
