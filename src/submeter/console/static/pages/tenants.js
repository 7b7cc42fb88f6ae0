import { get, list } from "../lib/api.js";
import { amount, count, moment, plain } from "../lib/format.js";
import { link, path } from "../lib/visit.js";
import { h } from "../lib/dom.js";
import { allowanceTile } from "../ui/allowance.js";
import { live } from "../ui/live.js";
import { addButton, button, card, empty, header, linkButton, padded, tiles } from "../ui/parts.js";
import { createRecord, deleteButton, editRecord, linkTo, recordFacts, schemaOf } from "../ui/records.js";
import { listing } from "../ui/table.js";
import { keysCard } from "./keys.js";
import { limitsCard } from "./limits.js";

const RELATED = {
  Clusters: "/clusters",
  Endpoints: "/endpoints",
  Usage: "/usage",
  Bills: "/bills",
  "Audit log": "/audit",
};

const allowance = (tenant) => (tenant.daily_tokens === null ? "No limit" : count(tenant.daily_tokens));

async function touches() {
  const zones = ["UTC", ...Intl.supportedValuesOf("timeZone")];
  return {
    limits: { names: (await list("/admin/shapes")).map((shape) => shape.limit) },
    timezone: { suggest: async (typed) => zones.filter((zone) => zone.toLowerCase().includes(typed.toLowerCase())) },
  };
}

export async function editTenant(tenant, only) {
  return editRecord("tenant", tenant, { touches: await touches(), only });
}

export async function tenantsPage() {
  const columns = [
    ["Name", (tenant) => linkTo("tenant", tenant)],
    ["Daily tokens", allowance, "number"],
    ["Requests a minute", (tenant) => count(tenant.requests_per_minute), "number"],
    ["Weight", (tenant) => plain(tenant.weight), "number"],
    ["Limits", (tenant) => plain(tenant.limits)],
    ["Time zone", (tenant) => tenant.timezone],
    ["Created", (tenant) => moment(tenant.created_at, { dateStyle: "medium" }), "unbroken"],
  ];
  const create = addButton("Create tenant", async () => createRecord("tenant", { touches: await touches() }));
  const whenEmpty = empty("tenants", "No tenants yet", "Create one for each team, and give it a manager's key.");
  return [
    header("Tenants", { about: "The teams. None sees another's keys, files or models.", actions: create }),
    await listing("/admin/tenants", { title: "All tenants", columns, whenEmpty, search: "tenants" }),
  ];
}

export async function tenantPage(_, name) {
  const [place, schema] = [path`/admin/tenants/${name}`, await schemaOf("tenant")];
  const load = () => Promise.all([get(place), get(`${place}/quota`), get("/admin/bill", { tenant: name })]);
  const draw = ([tenant, quota, bill]) => [
    header(name, {
      back: ["Tenants", "/tenants"],
      actions: [
        button("Edit", () => editTenant(tenant)),
        deleteButton("tenant", tenant, "Its keys, files and custom models go with it, and cannot be brought back."),
      ],
    }),
    h(
      "div.row",
      Object.entries(RELATED).map(([text, page]) => linkButton(text, link(page, { tenant: name }))),
    ),
    tiles(allowanceTile(quota), ["Bill this month", amount(bill.total)]),
    card("Details", padded(recordFacts(schema, tenant, { daily_tokens: allowance(tenant), limits: false }))),
  ];
  return Promise.all([live(load, draw), keysCard(name), limitsCard(name)]);
}
