import { call, can, get, list, post, session } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { count, moment } from "../lib/format.js";
import { bodySchema } from "../lib/openapi.js";
import { go, path } from "../lib/visit.js";
import { ask, confirmDelete } from "../ui/dialogs.js";
import { buildForm } from "../ui/form.js";
import { addButton, empty, header, meter, rowButton, state, switcher, twoLines } from "../ui/parts.js";
import { tenantFilter } from "../ui/pickers.js";
import { linkTo } from "../ui/records.js";
import { listing } from "../ui/table.js";
import { editTenant } from "./tenants.js";

const STATES = { pending: "Pending", approved: "Approved", declined: "Declined", all: "All" };
const NOTE = {
  properties: { note: { type: "string", nullable: true, description: "The tenant's managers will see it." } },
};

const tenantColumn = () => can("operator") && ["Tenant", ({ tenant }) => linkTo("tenant", { name: tenant })];

export async function limitsPage(query) {
  const cards = await Promise.all([limitsCard(query.tenant, true), requestsCard(query)]);
  const actions = can("operator")
    ? tenantFilter("/limits", query)
    : addButton("Request an increase", () => requestIncrease(session.tenant));
  return [
    header("Limits", { about: "How many dedicated units a tenant may hold.", actions }),
    can("operator") ? cards.reverse() : cards,
  ];
}

export function limitsCard(tenant, named) {
  const change = async (row) => editTenant(await get(path`/admin/tenants/${row.tenant}`), ["limits"]);
  const columns = [
    named && tenantColumn(),
    ["Limit", (row) => h("span.mono", row.limit)],
    ["Held", (row) => meter(`Units held of ${row.limit}`, row.used, row.units, "units")],
    ["Free", (row) => count(Math.max(row.units - row.used, 0)), "number"],
    can("operator") && ["", (row) => rowButton("Change", `${row.limit} of ${row.tenant}`, () => change(row))],
  ];
  return listing("/admin/limits", {
    title: "Service limits",
    query: { tenant },
    columns,
    whenEmpty: empty("limits", "No tenants yet", "Each tenant's limits start at 0."),
  });
}

/** It starts at `more` above what the tenant has of `limit`. */
export async function requestIncrease(tenant, limit, more = 1) {
  const [schema, held] = await Promise.all([
    bodySchema("post", "/admin/tenants/{tenant}/limit-requests"),
    list("/admin/limits", { tenant }),
  ]);
  const row = held.find((each) => each.limit === limit) ?? held[0];
  const options = () => held.map((each) => [each.limit, `${each.limit} (now ${count(each.units)})`]);
  const form = buildForm(schema, {
    values: { limit: row.limit, units: row.units + more },
    touches: { limit: { options } },
  });
  const submit = (fields) => post(path`/admin/tenants/${tenant}/limit-requests`, fields);
  return ask("Request an increase", {
    form,
    action: "Send the request",
    submit,
    done: "The operator has the request.",
  });
}

function requestsCard(query) {
  const chosen = query.state ?? (can("operator") ? "pending" : "all");
  const columns = [
    tenantColumn(),
    [
      "Asks for",
      (request) =>
        twoLines([h("span.mono", request.limit), " raised to ", h("b", count(request.units))], request.reason),
    ],
    ["State", (request) => twoLines(state(request.state), request.note)],
    ["Asked", (request) => moment(request.created_at), "unbroken"],
    ["", actions],
  ];
  return listing("/admin/limit-requests", {
    title: "Increase requests",
    query: { state: chosen === "all" ? null : chosen, tenant: query.tenant },
    columns,
    whenEmpty: empty(
      "limits",
      chosen === "all" ? "No requests" : `No ${chosen} requests`,
      "A manager asks for a higher limit, and the operator approves or declines.",
    ),
    actions: switcher("State", STATES, chosen, (value) => go("/limits", { ...query, state: value })),
    everyMs: 10_000,
  });
}

function actions({ name, tenant, limit, units, state }) {
  const place = path`/admin/limit-requests/${name}`;
  const decide = (verdict) => () =>
    ask(`${verdict} raising ${limit} to ${count(units)} for ${tenant}?`, {
      form: buildForm(NOTE),
      action: verdict,
      submit: (fields) => post(`${place}/${verdict.toLowerCase()}`, fields, { tenant }),
      done: `${verdict}d the request.`,
    });
  const remove = () =>
    confirmDelete("request", name, "The limit stays as it is.", () => call("DELETE", place, { query: { tenant } }));
  return can("operator") && state === "pending"
    ? [rowButton("Approve", name, decide("Approve"), "primary"), rowButton("Decline", name, decide("Decline"))]
    : rowButton("Delete", name, remove, "danger");
}
