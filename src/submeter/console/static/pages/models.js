import { get, list } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { compact, count, words } from "../lib/format.js";
import { path } from "../lib/visit.js";
import { live } from "../ui/live.js";
import { addButton, button, card, empty, facts, header, padded, state, twoLines } from "../ui/parts.js";
import { createRecord, deleteButton, editRecord, linkTo, recordFacts, schemaOf } from "../ui/records.js";
import { listing } from "../ui/table.js";
import { createCluster } from "./clusters.js";

const ADVANCED = [
  ...["version", "license", "deprecated", "matryoshka", "chunk_tokens_per_s", "arguments", "slots", "gpus"],
  ...["start_timeout_s", "gpu_memory_gb", "precision", "device", "kv_cache_tokens", "prefix_reuse"],
];

/** A new model of some engines is offered to nobody, so the form for one leaves those switches out. */
async function touches(creating = false) {
  const names = async (kind) => (await list(`/admin/${kind}`)).map(({ name }) => name);
  const [shapes, models] = await Promise.all([names("shapes"), names("models")]);
  return {
    ...Object.fromEntries(ADVANCED.map((name) => [name, { advanced: true }])),
    source: { placeholder: "HuggingFaceTB/SmolLM2-360M-Instruct" },
    kind: { hint: null },
    engine: { hint: "What runs it." },
    url: { when: ({ engine }) => engine === "remote" },
    api_key_env: { when: ({ engine }) => engine !== "builtin" },
    command: { when: ({ engine }) => !["builtin", "remote"].includes(engine) },
    successor: { advanced: true, options: () => models },
    prices: {
      hint: "Per million tokens on a shared endpoint. Batches cost the same unless they have prices of their own.",
    },
    hosting: {
      label: "Offer dedicated hosting",
      hint: "What one replica takes.",
      when: ({ engine }) => !creating || engine !== "remote",
    },
    fine_tuning: {
      label: "Offer fine-tuning",
      hint: "What a fine-tuning cluster takes.",
      when: ({ engine }) => !creating || ["builtin", "vllm"].includes(engine),
    },
    "hosting.shape": { options: () => shapes },
    "fine_tuning.shape": { options: () => shapes },
    "fine_tuning.stackable": { hint: "Several custom models of these methods may share a cluster." },
  };
}

export async function editModel(model, only) {
  return editRecord("model", model, { touches: await touches(), only });
}

export async function modelsPage() {
  const columns = [
    [
      "Name",
      (model) =>
        twoLines(
          h("div.row", linkTo("model", model), model.deprecated && state("deprecated")),
          h("span.verbatim", model.source),
        ),
    ],
    ["Kind", (model) => words(model.kind)],
    ["Engine", (model) => model.engine],
    ["Version", (model) => model.version],
    ["Parameters", (model) => compact(model.parameters), "number"],
    ["Context", (model) => count(model.context_tokens), "number"],
  ];
  const create = addButton("Create model", async () => createRecord("model", { touches: await touches(true) }));
  const whenEmpty = empty(
    "models",
    "No models yet",
    "A model is a Hugging Face id, a folder, or a name on another OpenAI-compatible server.",
  );
  return [
    header("Base models", { about: "What clusters can run, and tenants can tune.", actions: create }),
    await listing("/admin/models", { title: "All base models", columns, whenEmpty, search: "models" }),
  ];
}

/** Defaults that mean nothing for this kind of model or engine. */
function unused({ kind, engine }) {
  const names = [
    kind === "chat" ? "matryoshka" : "fine_tuning",
    ...(["builtin", "remote"].includes(engine) ? ["gpus", "start_timeout_s"] : []),
    ...(engine === "builtin" ? [] : ["precision", "device"]),
  ];
  return Object.fromEntries(names.map((name) => [name, false]));
}

export async function modelPage(_, name) {
  const schema = await schemaOf("model");
  const draw = (model) => [
    header(name, {
      back: ["Base models", "/models"],
      status: model.deprecated && state("deprecated"),
      actions: [
        addButton("Create cluster", () => createCluster({ model: name })),
        button("Edit", () => editModel(model)),
        deleteButton("model", model, "It leaves the catalogue. Its files stay where they are."),
      ],
    }),
    model.architecture &&
      card(
        "From its files",
        padded(
          facts(
            ["Architecture", model.architecture],
            ["Parameters", count(model.parameters)],
            model.dimensions && ["Dimensions", model.dimensions],
            ["Revision", model.revision],
          ),
        ),
      ),
    card("Settings", padded(recordFacts(schema, model, unused(model)))),
  ];
  return live(() => get(path`/admin/models/${name}`), draw);
}
