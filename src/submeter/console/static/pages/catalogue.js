import { can, list } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { compact, count, NONE, price, words } from "../lib/format.js";
import { link } from "../lib/visit.js";
import { tell } from "../ui/dialogs.js";
import { badge, button, card, empty, facts, header, linkButton, notice, padded, state, switcher } from "../ui/parts.js";
import { table } from "../ui/table.js";

const units = (sizing) => sizing && `${sizing.units} × ${sizing.shape}`;
const priceOf = (field) => (model) => model.prices?.[field] && price(model.prices[field]);

/** What can be compared. A line that none of the chosen has is left out. */
const TRAITS = {
  Kind: (model) => words(model.kind),
  "Base model": (model) => model.model,
  "Custom model": (model) => model.custom_model,
  Version: (model) => model.version,
  Architecture: (model) => model.architecture,
  Parameters: (model) => model.parameters && compact(model.parameters),
  Context: (model) => model.context_tokens && `${count(model.context_tokens)} tokens`,
  Dimensions: (model) => model.dimensions,
  Licence: (model) => model.license,
  "Input, per million": priceOf("input"),
  "Output, per million": priceOf("output"),
  "Batch input, per million": priceOf("batch_input"),
  "Batch output, per million": priceOf("batch_output"),
  "Cache hit, per million": priceOf("cache_hit"),
  Hosting: (model) => units(model.hosting),
  "Fine-tuning": (model) =>
    model.fine_tuning && `${model.fine_tuning.methods.map(words).join(", ")} on ${units(model.fine_tuning)}`,
  "A replica sustains": (model) => model.chunk_tokens_per_s && `${count(model.chunk_tokens_per_s)} tokens/s`,
  Successor: (model) => model.successor,
};
const ON_CARDS = ["Parameters", "Context", "Dimensions", "Licence", "Hosting"];

export function tryLink({ id, kind }) {
  const href = kind === "embedding" ? link("/embeddings", { model: id }) : link("/playground", { models: id });
  return h("a.button", { href, "aria-label": `Try ${id}` }, "Try");
}

export async function cataloguePage() {
  const [called, bases] = await Promise.all([list("/v1/models"), can("manager") ? list("/admin/models") : []]);
  const offers = [
    ...called.map((each) => ({ ...each, title: each.id, prices: each.shared ? each.prices : null, endpoint: true })),
    ...bases.map((each) => ({
      ...each,
      title: each.name,
      fine_tuning: each.kind === "chat" ? each.fine_tuning : null,
    })),
  ];
  const chosen = new Set();
  const compare = button("Compare", () => comparison([...chosen]), { kind: "primary" });
  const choose = (offer, on) => {
    chosen[on ? "add" : "delete"](offer);
    fill(compare, chosen.size ? `Compare ${chosen.size}` : "Compare").disabled = chosen.size < 2;
  };
  const cards = new Map(offers.map((offer) => [offer, offerCard(offer, choose)]));
  const shown = h("div.stack");
  let kind = "";
  const narrow = () => {
    const text = search.value.trim().toLowerCase();
    const fits = (offer) =>
      offer.kind.startsWith(kind) &&
      [offer.title, offer.model, offer.architecture].join(" ").toLowerCase().includes(text);
    const section = (title, members) =>
      members.length > 0 && [
        h("h2", title),
        h(
          "div.offers",
          members.map((offer) => cards.get(offer)),
        ),
      ];
    const found = offers.filter(fits);
    fill(
      shown,
      section(
        "Ready to call",
        found.filter((offer) => offer.endpoint),
      ),
      section(
        "Base models, to host or tune",
        found.filter((offer) => !offer.endpoint),
      ),
      !found.length &&
        card(
          null,
          empty(
            "catalogue",
            offers.length ? "Nothing matches" : "No models yet",
            "The operator adds models, and shares endpoints.",
          ),
        ),
    );
  };
  const search = h("input", {
    type: "search",
    placeholder: "Search models",
    "aria-label": "Search models",
    oninput: narrow,
  });
  const kinds = switcher("Kind", { "": "All", chat: "Chat", embedding: "Embedding" }, kind, (value) =>
    narrow((kind = value)),
  );
  choose(null, false);
  narrow();
  return [
    header("Catalogue", { about: "The models that you can use. Tick two or more to compare them.", actions: compare }),
    h("div.row", search, kinds),
    shown,
  ];
}

function offerCard(offer, choose) {
  const onchange = (event) => choose(offer, event.target.checked);
  const box = h("input", {
    type: "checkbox",
    "aria-label": `Compare ${offer.endpoint ? "" : "base model "}${offer.title}`,
    onchange,
  });
  const prices =
    offer.prices &&
    `${price(offer.prices.input)} in${offer.kind === "chat" ? `, ${price(offer.prices.output)} out` : ""}`;
  const host =
    offer.hosting &&
    h("a.button", { href: link("/clusters", { create: offer.title }), "aria-label": `Host ${offer.title}` }, "Host");
  return card(
    null,
    padded(
      h(
        "div",
        h("div.row.spread", h("h3", offer.title), offer.endpoint && state(offer.state)),
        h("p.note", offer.custom_model ?? offer.model ?? offer.architecture ?? `${words(offer.engine)} engine`),
      ),
      h(
        "div.row",
        badge(words(offer.kind)),
        offer.endpoint && badge(offer.shared ? "Shared" : "Dedicated", offer.shared ? "quiet" : "busy"),
      ),
      offer.deprecated && notice(`Deprecated.${offer.successor ? ` Move to \`${offer.successor}\`.` : ""}`, "warn"),
      facts(
        ...ON_CARDS.map((label) => [label, TRAITS[label](offer)]).filter(([, value]) => value),
        offer.endpoint && prices && ["Per million tokens", prices],
      ),
      h("div.row.spread", h("label.check", box, "Compare"), offer.endpoint ? tryLink(offer) : host),
    ),
  );
}

function comparison(offers) {
  const traits = Object.entries(TRAITS).filter(([, read]) => offers.some(read));
  const columns = [
    ["Model", ([label]) => label],
    ...offers.map((offer) => [offer.title, ([, read]) => read(offer) || NONE]),
  ];
  const chats = offers.filter((offer) => offer.endpoint && offer.kind === "chat").map((offer) => offer.id);
  const both =
    chats.length > 1 && h("div", linkButton("Compare their replies", link("/playground", { models: chats.join() })));
  return tell("Comparison", [h("div.card.matrix", table(traits, columns)), both]);
}
