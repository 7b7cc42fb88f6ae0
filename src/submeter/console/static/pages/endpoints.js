import { can, get, list } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { plain, words } from "../lib/format.js";
import { path } from "../lib/visit.js";
import { ask, code } from "../ui/dialogs.js";
import { live } from "../ui/live.js";
import { addButton, badge, button, card, empty, facts, header, padded, state } from "../ui/parts.js";
import { searching, tenantFilter } from "../ui/pickers.js";
import { createRecord, deleteButton, editRecord, linkTo, ownerColumn, recordFacts, schemaOf } from "../ui/records.js";
import { listing } from "../ui/table.js";
import { tryLink } from "./catalogue.js";
import { createCluster } from "./clusters.js";

const BY_MEANING = ["embedding_endpoint", "threshold", "dimensions", "metric", "verify"];

const semantic = ({ cache }) => cache && cache.mode !== "standard";
const clusterLink = ({ cluster, tenant }) => linkTo("cluster", { name: cluster, tenant });

export function endpointColumns(ofOneCluster) {
  const extras = (endpoint) => {
    const names = [
      endpoint.cache && `Cache: ${endpoint.cache.mode}`,
      endpoint.keywords && "Keyword filter",
      endpoint.async && "Batches",
    ];
    return h(
      "div.row",
      names.filter(Boolean).map((name) => badge(name)),
    );
  };
  return [
    ["Name", (endpoint) => h("div.row", linkTo("endpoint", endpoint), endpoint.shared && badge("Shared", "busy"))],
    !ofOneCluster && ownerColumn(),
    !ofOneCluster && ["Cluster", clusterLink],
    ["Model", (endpoint) => endpoint.model],
    ["Value adds", extras],
  ];
}

export async function endpointsPage(query) {
  const whenEmpty = empty(
    "endpoints",
    "No endpoints yet",
    "An endpoint on your cluster serves its base model or a custom one, with a cache and a keyword filter if you like.",
  );
  const options = {
    query: { tenant: query.tenant },
    columns: endpointColumns(),
    whenEmpty,
    search: "endpoints",
    actions: tenantFilter("/endpoints", query),
  };
  return [
    header("Endpoints", {
      about: "The names that clients put in `model`.",
      actions: addButton("Create endpoint", () => createEndpoint({ tenant: query.tenant })),
    }),
    await listing("/admin/endpoints", { title: query.tenant ? `Of ${query.tenant}` : "All endpoints", ...options }),
  ];
}

/** One tenant's, or null for the operator with no tenant in view, who has too many to choose from. */
async function hostingClusters(tenant) {
  if (can("operator") && !tenant) return null;
  return (await list("/admin/clusters", { tenant })).filter(({ type }) => type === "hosting");
}

async function touchesFor(clusters) {
  const [customs, called] = await Promise.all([
    clusters && list("/v1/custom-models", { search: clusters[0].tenant }),
    list("/v1/models"),
  ]);
  const fitting = (values) => {
    const cluster = clusters.find(({ name }) => name === values.cluster);
    return customs
      .filter((each) => each.base_model === cluster?.model && each.tenant === cluster.tenant)
      .map(({ name }) => name);
  };
  return {
    cluster: clusters
      ? { options: () => clusters.map(({ name, model }) => [name, `${name} (${model})`]) }
      : { suggest: searching("/admin/clusters") },
    model: clusters
      ? { options: fitting, none: "The cluster's base model" }
      : { suggest: searching("/v1/custom-models") },
    tenant: can("operator") && { suggest: searching("/admin/tenants") },
    shared: can("operator") && {},
    async: { hint: "Turning it off lets accepted ones finish." },
    keywords: { label: "Keyword filter" },
    max_inputs: { advanced: true },
    default_max_tokens: { advanced: true },
    cache: { label: "Response cache", hint: "Answers a repeated question without calling the model." },
    "cache.mode": { hint: "`standard` matches exactly, and `semantic` by meaning too." },
    "cache.default": { when: ({ cache }) => cache?.mode === "both", none: "Not set" },
    "cache.ttl_s": { label: "Lifetime (seconds)", hint: "From an hour to a week." },
    "cache.embedding_endpoint": {
      when: semantic,
      options: () => called.filter(({ kind }) => kind === "embedding").map(({ id }) => id),
    },
    "cache.threshold": { when: semantic },
    "cache.dimensions": { when: semantic, placeholder: "All" },
    "cache.metric": { when: semantic },
    "cache.verify": { when: semantic, hint: "Serve a match only if every difference in wording is harmless." },
    "cache.conversational": { hint: "The server keeps each conversation's history." },
  };
}

export async function createEndpoint(values) {
  const clusters = await hostingClusters(values.tenant);
  if (clusters?.length === 0)
    return clusterFirst(values, {}, "An endpoint needs a hosting cluster, and there is none yet.");
  return createRecord("endpoint", { values, touches: await touchesFor(clusters) });
}

/** Gives a custom model an endpoint, on a new cluster if none runs its base model. */
export async function deploy({ name, base_model, tenant }) {
  const clusters = await hostingClusters(tenant);
  const cluster = clusters?.find(({ model }) => model === base_model);
  const values = { model: name, tenant, cluster: cluster?.name };
  return clusters && !cluster
    ? clusterFirst(values, { model: base_model }, `No cluster of yours hosts ${base_model} yet.`)
    : createEndpoint(values);
}

async function clusterFirst(values, wanted, why) {
  const agreed = await ask("A cluster comes first", { about: why, action: "Create one", submit: () => true });
  const cluster = agreed && (await createCluster({ ...wanted, tenant: values.tenant }, () => {}));
  return cluster && createEndpoint({ ...values, cluster: cluster.name });
}

export async function endpointPage({ tenant }, name) {
  const schema = await schemaOf("endpoint");
  const load = async () => {
    const endpoint = await get(path`/admin/endpoints/${name}`, { tenant });
    const cluster = await get(path`/admin/clusters/${endpoint.cluster}`, { tenant: endpoint.tenant });
    return { endpoint, cluster, kind: (await get(path`/admin/models/${cluster.model}`)).kind };
  };
  return live(
    load,
    (data) => drawEndpoint(data, schema),
    ({ cluster }) => (cluster.state === "ready" ? 10_000 : 1000),
  );
}

function drawEndpoint({ endpoint, cluster, kind }, schema) {
  const { name, tenant, cache, keywords } = endpoint;
  const edit = async (only) => {
    const record = { ...endpoint, model: endpoint.model === cluster.model ? null : endpoint.model };
    return editRecord("endpoint", record, { touches: await touchesFor(await hostingClusters(tenant)), only });
  };
  const change = (field) => button("Change", () => edit([field]), { kind: "small", label: `Change the ${field}` });
  const off = (text) => h("p.muted", `Off. ${text}`);
  const request =
    kind === "chat"
      ? { path: "/v1/chat/completions", body: { model: name, messages: [{ role: "user", content: "Hello" }] } }
      : { path: "/v1/embeddings", body: { model: name, input: ["Hello"] } };
  const actions = [
    !(can("operator") && tenant) && tryLink({ id: name, kind }),
    button("Edit", () => edit()),
    deleteButton("endpoint", endpoint, "Calls to it will fail at once. Its cluster goes on running, and being billed."),
  ];
  const left = { cache: false, keywords: false, ...(kind === "chat" && { max_inputs: false }) };
  const settings =
    cache &&
    Object.entries(cache)
      .filter(([field, value]) => value !== null && (semantic(endpoint) || !BY_MEANING.includes(field)))
      .map(([field, value]) => [words(field), plain(value)]);
  return [
    header(name, { back: ["Endpoints", "/endpoints"], status: state(cluster.state), actions }),
    card("Details", padded(recordFacts(schema, endpoint, { cluster: clusterLink(endpoint), ...left }))),
    h(
      "div.halves",
      kind === "chat" &&
        card(
          "Response cache",
          padded(cache ? facts(...settings) : off("Every request calls the model.")),
          change("cache"),
        ),
      card(
        "Keyword filter",
        padded(
          keywords
            ? [h("p.note", "Blocked in prompts and replies:"), h("p.verbatim.bounded", keywords)]
            : off("No word is blocked."),
        ),
        change("keywords"),
      ),
    ),
    card("Call it", padded(code(request))),
  ];
}
