import { call, can, get, list, session } from "../lib/api.js";
import { fill, h, prose } from "../lib/dom.js";
import { amount, count, moment, words } from "../lib/format.js";
import { debounced, path } from "../lib/visit.js";
import { chart } from "../ui/chart.js";
import { live } from "../ui/live.js";
import {
  addButton,
  button,
  card,
  empty,
  facts,
  header,
  notice,
  padded,
  state,
  switcher,
  tiles,
  twoLines,
} from "../ui/parts.js";
import { searching, tenantFilter } from "../ui/pickers.js";
import { createRecord, deleteButton, editRecord, linkTo, ownerColumn, recordFacts, schemaOf } from "../ui/records.js";
import { listing, table } from "../ui/table.js";
import { createEndpoint, endpointColumns } from "./endpoints.js";
import { requestIncrease } from "./limits.js";
import { noReplicas, replicaColumns } from "./machines.js";

const SPANS = { 1: "1 hour", 6: "6 hours", 24: "1 day", 168: "7 days" };

const band = ({ throughput }) => throughput && `${count(throughput.min)} to ${count(throughput.max)} tokens/s`;
const short = (cluster) => cluster.ready_replicas < cluster.replicas;
const readiness = (cluster) => `${cluster.ready_replicas} of ${cluster.replicas}`;

export async function clustersPage(query) {
  const columns = [
    ["Name", (cluster) => linkTo("cluster", cluster)],
    ownerColumn(),
    ["State", (cluster) => twoLines(state(cluster.state), short(cluster) && prose(cluster.reason ?? ""))],
    ["Type", (cluster) => twoLines(words(cluster.type), cluster.temporary && "Temporary")],
    ["Model", (cluster) => cluster.model],
    ["Replicas ready", (cluster) => twoLines(readiness(cluster), band(cluster))],
    ["Units", (cluster) => cluster.shape && `${cluster.units} × ${cluster.shape}`],
  ];
  const whenEmpty = empty(
    "clusters",
    "No clusters yet",
    "A dedicated cluster has cores or GPUs of its own, no daily allowance, and a price by the hour.",
  );
  const options = {
    query: { tenant: query.tenant },
    columns,
    whenEmpty,
    search: "clusters",
    actions: tenantFilter("/clusters", { tenant: query.tenant }),
    everyMs: 3000,
  };
  const clusters = await listing("/admin/clusters", {
    title: query.tenant ? `Of ${query.tenant}` : "All clusters",
    ...options,
  });
  if (query.create) createCluster({ model: query.create });
  return [
    header("Clusters", {
      about: "Capacity for one base model, to host or to tune.",
      actions: addButton("Create cluster", () => createCluster({ tenant: query.tenant })),
    }),
    clusters,
  ];
}

/** `kept` is the model of a cluster that cannot change it. */
function touchesFor(models, kept) {
  const chunk = ({ model = kept }) => models.find(({ name }) => name === model)?.chunk_tokens_per_s;
  const hosting = ({ type }) => type !== "fine_tuning";
  const label = ({ name, deprecated, chunk_tokens_per_s: size }) =>
    [name, deprecated && "deprecated", size && `in chunks of ${count(size)} tokens/s`].filter(Boolean).join(", ");
  return {
    model: !kept && { options: () => models.map((model) => [model.name, label(model)]) },
    type: {
      options: () => ["hosting", "fine_tuning"].map((type) => [type, words(type)]),
      hint: "For endpoints, or for jobs.",
    },
    tenant: can("operator") && { suggest: searching("/admin/tenants") },
    replicas: { when: (values) => hosting(values) && !values.throughput },
    throughput: {
      label: "Scale with demand",
      hint: "Provisioned throughput, in whole chunks, in place of a fixed number of replicas.",
      when: (values) => hosting(values) && chunk(values),
    },
    "throughput.min": { label: "Least tokens/s", hint: "With 0, it stops when it is idle." },
    "throughput.max": { label: "Most tokens/s", hint: "This is what counts against the limit." },
    "throughput.scale_down_s": { label: "Scale down after (seconds)" },
    concurrency: can("operator") && { advanced: true },
  };
}

export async function createCluster(values, then) {
  return createRecord("cluster", { values, touches: touchesFor(await list("/admin/models")), preview: estimate, then });
}

async function editCluster(cluster) {
  const touches = touchesFor(await list("/admin/models"), cluster.tenant && cluster.model);
  // The record has the number that is running, which may not be the one that was last written.
  const complete = (edits, { replicas }) => (edits.throughput === null ? { ...edits, replicas } : edits);
  return editRecord("cluster", cluster, { touches, complete, preview: (form) => estimate(form, cluster) });
}

/** The price of what the form holds, for a new cluster or an `existing` one. */
function estimate(form, existing) {
  const element = h("div.estimate.stack.tight", { role: "status", "aria-label": "Estimate" });
  const update = debounced(async (signal) => {
    const { model, type, tenant, replicas, throughput } = { ...existing, ...form.read() };
    const owner = can("operator") ? tenant : session.tenant;
    const say = (text) => signal.aborted || fill(element, h("p.note", text));
    if (!owner) return say("The operator's own clusters count against no limit, and are not billed.");
    if (!model || (throughput && !throughput.max))
      return say("The price appears once the form has a model and a size.");
    try {
      const cost = await call("POST", "/admin/estimate", {
        body: { name: existing?.name, model, type, tenant, replicas, throughput },
        signal,
      });
      fill(element, figures(cost, existing), cost.increase_needed > 0 && shortfall(cost, owner));
    } catch (error) {
      if (!signal.aborted) fill(element, notice(error.message, "warn"));
    }
  });
  update();
  return { element, update };
}

function figures(cost, existing) {
  const range = ({ min, max }) => (min === max ? amount(max) : `${amount(min)} to ${amount(max)}`);
  return facts(
    ["Price per hour", range(cost.price_per_hour)],
    ["Per month", range(cost.price_per_month)],
    !existing && Number(cost.minimum_charge) > 0 && ["Minimum charge", amount(cost.minimum_charge)],
    ["Units", `${count(cost.units)} × ${cost.product}`],
    ["Counts against the limit", count(cost.counted)],
  );
}

function shortfall({ limit, increase_needed }, tenant) {
  const request = button("Request an increase", () => requestIncrease(tenant, limit, increase_needed), {
    kind: "small",
  });
  return notice(`This needs ${count(increase_needed)} more of the limit \`${limit}\`.`, "warn", request);
}

export async function clusterPage({ tenant }, name) {
  const place = path`/admin/clusters/${name}`;
  const load = async () => {
    const cluster = await get(place, { tenant });
    const on = (each) => each.cluster === name && each.tenant === cluster.tenant;
    // A tenant's name narrows the list. The operator's own are those that its key may call.
    const endpoints = cluster.tenant ? list("/admin/endpoints", { tenant: cluster.tenant }) : ownEndpoints(cluster);
    const lists = await Promise.all([
      endpoints,
      can("operator") ? list("/admin/replicas", { cluster: name, tenant: cluster.tenant }) : [],
    ]);
    return { cluster, endpoints: lists[0].filter(on), replicas: lists[1].filter(on) };
  };
  const [schema, demand] = await Promise.all([schemaOf("cluster"), demandCard(place, tenant)]);
  return live(
    load,
    (data) => drawCluster(data, schema, demand),
    ({ cluster }) => (cluster.state === "ready" ? 5000 : 1000),
  );
}

async function ownEndpoints(cluster) {
  const called = (await list("/v1/models")).filter(({ model }) => model === cluster.model);
  return Promise.all(called.map(({ id }) => get(path`/admin/endpoints/${id}`)));
}

function drawCluster({ cluster, endpoints, replicas }, schema, demand) {
  const hosting = cluster.type === "hosting";
  const actions = [
    hosting && button(cluster.tenant ? "Resize" : "Edit", () => editCluster(cluster)),
    deleteButton(
      "cluster",
      cluster,
      "Its replicas stop, and so does its bill. What is left of a minimum commitment is charged.",
    ),
  ];
  const add = addButton("Create endpoint", () => createEndpoint({ cluster: cluster.name, tenant: cluster.tenant }));
  const none = empty("endpoints", "No endpoints yet", "Clients call a cluster through an endpoint.");
  return [
    header(cluster.name, { back: ["Clusters", "/clusters"], status: state(cluster.state), actions }),
    short(cluster) && notice(cluster.reason, cluster.state === "starting" ? "busy" : "warn"),
    tiles(
      [
        "Replicas ready",
        readiness(cluster),
        cluster.draining_replicas ? `${cluster.draining_replicas} more finishing their replies` : band(cluster),
      ],
      cluster.shape && ["Units", count(cluster.units), `Of the shape ${cluster.shape}`],
      hosting && ["Endpoints", count(endpoints.length)],
    ),
    hosting && [demand, card("Endpoints", table(endpoints, endpointColumns(true), none), add)],
    can("operator") && card("Replicas", table(replicas, replicaColumns(), noReplicas())),
    card("Details", padded(recordFacts(schema, cluster, { type: words(cluster.type), throughput: band(cluster) }))),
  ];
}

async function demandCard(place, tenant) {
  let hours = 1;
  const draw = ({ samples, hours }) => {
    if (!samples.length)
      return empty(
        "usage",
        "No demand recorded yet",
        "Tokens per second, in and out, appear here as the cluster runs.",
      );
    const points = (field) => samples.filter((each) => each[field] !== null).map((each) => [each.at, each[field]]);
    const series = [
      { name: "Demand, tokens/s", points: points("demand_tokens_per_s"), area: true },
      { name: "Provisioned, tokens/s", points: points("provisioned_tokens_per_s"), steps: true },
    ].filter(({ points }) => points.length);
    const x = (at) => moment(at, { weekday: hours > 24 ? "short" : undefined, hour: "numeric", minute: "2-digit" });
    const unknown = "What is provisioned is shown once the operator gives the model its chunk size.";
    return padded(
      chart("Demand against provisioned tokens per second", series, { x }),
      series.length === 1 && h("p.note", unknown),
      hours > 1 && h("p.note", "Each point is a mean of several minutes, so short peaks look lower than they were."),
    );
  };
  const region = await live(
    async () => ({ hours, samples: await list(`${place}/demand`, { tenant, hours }) }),
    draw,
    10_000,
  );
  return card(
    "Demand and capacity",
    region,
    switcher("Span", SPANS, hours, (value) => region.refresh((hours = Number(value)))),
  );
}
