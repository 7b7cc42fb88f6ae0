import { can } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { moment, plain } from "../lib/format.js";
import { tell } from "../ui/dialogs.js";
import { card, empty, header, rowButton, state, twoLines } from "../ui/parts.js";
import { tenantFilter } from "../ui/pickers.js";
import { paged, table } from "../ui/table.js";

export async function auditPage(query) {
  return [
    header("Audit log", { about: "Every change, and who made it.", actions: tenantFilter("/audit", query) }),
    card(
      null,
      await paged("/admin/audit", { tenant: query.tenant }, ({ data }, pager) => h("div", changesTable(data), pager)),
    ),
  ];
}

/** For the audit log, and for what a config would change, which has no time or author yet. */
export function changesTable(
  changes,
  whenEmpty = empty("audit", "No changes yet", "Whatever is created, edited or deleted is listed here."),
) {
  const past = changes.some(({ at }) => at);
  const fields = (change) => Object.entries(change.fields ?? {});
  const brief = ([name, [before, after]]) => `${name}: ${plain(before).slice(0, 60)} → ${plain(after).slice(0, 60)}`;
  const columns = [
    ["Field", ([name]) => name],
    ["Before", ([, [before]]) => plain(before), "verbatim"],
    ["After", ([, [, after]]) => plain(after), "verbatim"],
  ];
  const details = (change) => tell(`The ${change.kind} ${change.name}`, h("div.card", table(fields(change), columns)));
  return table(
    changes,
    [
      past && ["When", (change) => moment(change.at), "unbroken"],
      past && ["Who", (change) => change.actor],
      ["Action", (change) => state(change.action)],
      [
        "What",
        (change) =>
          twoLines(
            [`${change.kind} `, h("b", change.name)],
            change.action === "update" ? fields(change).map(brief).join("; ") : change.fields.filename?.[1],
          ),
      ],
      can("operator") && ["Tenant", (change) => change.tenant],
      ["", (change) => fields(change).length > 0 && rowButton("Fields", `of ${change.name}`, () => details(change))],
    ],
    whenEmpty,
  );
}
