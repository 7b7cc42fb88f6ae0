import { can, get } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { amount, count, decimal, moment, price } from "../lib/format.js";
import { address, link } from "../lib/visit.js";
import { card, download, empty, header, tiles, twoLines } from "../ui/parts.js";
import { tenantFilter } from "../ui/pickers.js";
import { paged, table } from "../ui/table.js";

const money = (value) => h("span", { title: `Exactly ${value}` }, amount(value));
const titleOf = (month) => moment(`${month}-01`, { month: "long", year: "numeric", timeZone: "UTC" });

export async function billsPage(query) {
  const asked = { tenant: query.tenant, month: query.month };
  if (!can("operator") || query.tenant) {
    const { month, total, data: lines } = await get("/admin/bill", asked);
    const part = (field) => lines.filter((line) => line[field]).reduce((sum, line) => sum + Number(line.amount), 0);
    const sums = { month, total, clusters: part("cluster"), tokens: part("endpoint") };
    return [heading(sums, query), linesCard(lines, month)];
  }
  const [sums, pages] = await Promise.all([get("/admin/bill/total", asked), paged("/admin/bill", asked, drawTenants)]);
  return [heading(sums, query, "Of all tenants"), pages];
}

function heading({ month, total, clusters, tokens }, query, whose) {
  const step = (text, label, months) => {
    const date = new Date(`${month}-01`);
    date.setUTCMonth(date.getUTCMonth() + months);
    return h(
      "a.button",
      { href: link("/bills", { ...query, month: date.toISOString().slice(0, 7) }), "aria-label": label },
      text,
    );
  };
  const csv = address("/admin/bill", { tenant: query.tenant, month, format: "csv" });
  return [
    header("Bills", {
      about: "Cluster time and tokens, at the price of the moment. The CSV has the exact amounts.",
      actions: [
        tenantFilter("/bills", query),
        h("div.row.joined", step("←", "Previous month", -1), h("b", titleOf(month)), step("→", "Next month", 1)),
        download("Download CSV", csv, `bill-${month}.csv`),
      ],
    }),
    tiles(["Total", money(total), whose], ["Dedicated clusters", amount(clusters)], ["Tokens", amount(tokens)]),
  ];
}

function drawTenants({ month, data: lines, tenants }, pager) {
  const name = ([tenant]) =>
    tenant === "operator" ? tenant : h("a.name", { href: link("/bills", { tenant, month }) }, tenant);
  const columns = [
    ["Tenant", name],
    ["Amount", ([, value]) => money(value), "number"],
  ];
  const who = pager ? "No tenant on this page" : "No tenant";
  const none = empty("bills", "Nothing to bill", `${who} used anything in ${titleOf(month)}.`);
  return [
    card("By tenant", [table(Object.entries(tenants), columns, none), pager]),
    lines.length > 0 && linesCard(lines, month, true),
  ];
}

function linesCard(lines, month, ofSeveral) {
  const columns = [
    ofSeveral && ["Tenant", (line) => line.tenant],
    ["Item", (line) => twoLines(line.cluster ? `Cluster ${line.cluster}` : `Endpoint ${line.endpoint}`, line.item)],
    ["Units", (line) => line.units, "number"],
    [
      "Quantity",
      (line) => (line.cluster ? `${decimal(line.quantity)} hours` : `${count(line.quantity * 1e6)} tokens`),
      "number",
    ],
    ["Price", (line) => twoLines(price(line.price), line.cluster ? "a unit-hour" : "a million"), "number"],
    ["Amount", (line) => h("b", money(line.amount)), "number"],
  ];
  const none = empty("bills", "Nothing to bill", `No tokens or cluster time were used in ${titleOf(month)}.`);
  return card(ofSeveral ? "Lines of these tenants" : "Lines", table(lines, columns, none));
}
