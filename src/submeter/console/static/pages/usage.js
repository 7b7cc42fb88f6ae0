import { call, can, get, list, session } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { compact, count, moment, sum, words } from "../lib/format.js";
import { go, path } from "../lib/visit.js";
import { chart } from "../ui/chart.js";
import { ask } from "../ui/dialogs.js";
import { button, card, empty, header, padded, switcher, tiles } from "../ui/parts.js";
import { tenantFilter } from "../ui/pickers.js";
import { paged, table } from "../ui/table.js";

const DAY_S = 86_400;
const SPANS = { 7: "7 days", 30: "30 days", 90: "90 days" };
const SUMS = {
  Requests: "requests",
  "Tokens in": "prompt_tokens",
  "Tokens out": "completion_tokens",
  "Of the allowance": "allowance_tokens",
  "Cache hits": "cache_hits",
  "Tokens saved": "tokens_saved",
};

/** The tenant's own dates, up to today by the server's clock. */
export function lastDays({ resets_at, timezone }, length) {
  const today = Date.parse(new Date((resets_at - 1) * 1000).toLocaleDateString("sv", { timeZone: timezone }));
  return Array.from({ length }, (_, index) =>
    new Date(today - (length - 1 - index) * DAY_S * 1000).toISOString().slice(0, 10),
  );
}

export function tokensChart(rows, days) {
  if (!rows.length) return empty("usage", "No usage yet", "Every call to a model is counted here.");
  const byDay = Map.groupBy(rows, (row) => row.day);
  const all = [...new Set([...days, ...byDay.keys()])].sort(); // Another tenant may be a day ahead.
  const series = (name, field) => ({
    name,
    points: all.map((day) => [Date.parse(day) / 1000, sum(byDay.get(day) ?? [], field)]),
  });
  const x = (at) => moment(at, { month: "short", day: "numeric", timeZone: "UTC" });
  return padded(
    chart(
      "Tokens by day",
      [series("In", "prompt_tokens"), series("Out", "completion_tokens"), series("From the cache", "tokens_saved")],
      { bars: true, x },
    ),
  );
}

export async function usagePage(query) {
  const tenant = can("operator") ? query.tenant : session.tenant;
  const groups = ["tenant", "endpoint", "model", "day"].slice(tenant ? 1 : 0);
  const [span, by] = [
    Object.hasOwn(SPANS, query.days) ? query.days : 30,
    groups.includes(query.by) ? query.by : groups[0],
  ];
  const days = lastDays(await get(query.tenant ? path`/admin/tenants/${tenant}/quota` : "/v1/quota"), Number(span));
  const totals = (rows, pager) => {
    const grouped = [...Map.groupBy(rows, (row) => row[by])].sort(
      ([a], [b]) => a.localeCompare(b) * (by === "day" ? -1 : 1),
    );
    const columns = [
      [words(by), ([name]) => h("span.name", name)],
      ...Object.entries(SUMS).map(([title, field]) => [title, ([, members]) => count(sum(members, field)), "number"]),
    ];
    const grouping = switcher("Group by", Object.fromEntries(groups.map((name) => [name, words(name)])), by, (value) =>
      go("/usage", { ...query, by: value }),
    );
    return card(
      pager ? "Totals of one page of tenants" : "Totals",
      [table(grouped, columns, empty("usage", "No usage", "These tenants made no calls in this time.")), pager],
      grouping,
    );
  };
  const asked = { tenant, since: days[0] };
  // Everyone's sums come whole by day and model, and otherwise for a page of tenants at a time.
  const [rows, pages] = await Promise.all([
    list(tenant ? "/admin/usage" : "/admin/usage/total", asked),
    !tenant && !["day", "model"].includes(by) && paged("/admin/usage", asked, ({ data }, pager) => totals(data, pager)),
  ]);
  const actions = [
    tenantFilter("/usage", query),
    switcher("Span", SPANS, span, (value) => go("/usage", { ...query, days: value })),
    tenant && purgeButton(tenant),
  ];
  return [
    header("Usage", { about: `Every call${tenant ? "" : " of every tenant"}, by the tenant's own calendar.`, actions }),
    tiles(
      ["Requests", count(sum(rows, "requests"))],
      ["Tokens in", compact(sum(rows, "prompt_tokens"))],
      ["Tokens out", compact(sum(rows, "completion_tokens"))],
      ["Cache hits", count(sum(rows, "cache_hits")), `${compact(sum(rows, "tokens_saved"))} tokens saved`],
    ),
    card("Tokens by day", tokensChart(rows, days)),
    rows.length > 0 && (pages || totals(rows)),
  ];
}

function purgeButton(tenant) {
  const purge = () =>
    ask(`Empty the cache of ${tenant}?`, {
      about: "Its cached replies go, on every endpoint. Conversations stay.",
      action: "Empty it",
      danger: true,
      submit: () => call("DELETE", path`/admin/tenants/${tenant}/cache`),
      done: "The cache is empty.",
    });
  return button("Empty the cache", purge);
}
