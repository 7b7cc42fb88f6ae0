import { h } from "../lib/dom.js";
import { count, price, some, words } from "../lib/format.js";
import { addButton, empty, header, rowButton, twoLines } from "../ui/parts.js";
import { createRecord, deleteRecord, editRecord, linkTo, schemaOf } from "../ui/records.js";
import { listing } from "../ui/table.js";
import { editModel } from "./models.js";

export async function pricesPage() {
  const kinds = Object.keys((await schemaOf("model")).properties.prices.properties);
  const tokens = [
    ["Model", (model) => linkTo("model", model)],
    ...kinds.map((kind) => [words(kind), (model) => price(model.prices?.[kind]), "number"]),
    ["", (model) => rowButton("Edit", `prices of ${model.name}`, () => editModel(model, ["prices"]))],
  ];
  const actions = (shape) => [
    rowButton("Edit", `shape ${shape.name}`, () => editRecord("shape", shape)),
    rowButton(
      "Delete",
      `shape ${shape.name}`,
      () => deleteRecord("shape", shape, "Earlier bills keep their lines."),
      "danger",
    ),
  ];
  const units = [
    ["Shape", (shape) => twoLines(h("span.name", shape.name), shape.product)],
    ["One unit", (shape) => `${some(shape.cpus, "core")}, ${some(shape.gpus, "GPU")}, ${count(shape.memory_gb)} GB`],
    [
      "Limit",
      (shape) =>
        twoLines(
          h("span.mono", shape.limit),
          shape.multiplier > 1 && `Each unit counts ${count(shape.multiplier)} times`,
        ),
    ],
    ["Per counted hour", (shape) => price(shape.price_per_hour), "number"],
    ["Minimum hours", (shape) => count(shape.minimum_hours), "number"],
    ["", actions],
  ];
  const create = addButton("Create shape", () => createRecord("shape", { then: () => {} }));
  const noModels = empty("prices", "No models yet", "Each base model has its own prices.");
  return [
    header("Prices", { about: "A new price holds from now on, and alters no earlier line of a bill." }),
    await Promise.all([
      listing("/admin/models", { title: "Shared endpoints, per million tokens", columns: tokens, whenEmpty: noModels }),
      listing("/admin/shapes", { title: "Dedicated units", columns: units, actions: create }),
    ]),
  ];
}
