import { can, get, list, session } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { amount, count, some, sum } from "../lib/format.js";
import { link } from "../lib/visit.js";
import { allowanceTile } from "../ui/allowance.js";
import { icon } from "../ui/icons.js";
import { live } from "../ui/live.js";
import { card, empty, header, linkButton, notice, state, tiles } from "../ui/parts.js";
import { table } from "../ui/table.js";
import { changesTable } from "./audit.js";
import { tryLink } from "./catalogue.js";
import { lastDays, tokensChart } from "./usage.js";

const COUNTED = 100;
const STARTS = [
  ["playground", "user", "Chat with models", "Side by side, with the same call as code."],
  ["prompt", "user", "Prompt a spreadsheet", "Run a template over every row of a file."],
  ["tuning", "user", "Fine-tune", "Teach a model from your own examples."],
  ["clusters", "manager", "Go dedicated", "Your own capacity, with no daily allowance."],
];

export async function overviewPage() {
  if (can("operator"))
    return [header("Overview", { about: "The whole installation." }), await live(readFleet, drawFleet, 10_000)];
  const start = ([page, , title, text]) =>
    h("a.card.start", { href: link(`/${page}`) }, icon(page), h("h3", title), h("p.note", text));
  const starts = h("div.starts", STARTS.filter(([, role]) => can(role)).map(start));
  return [
    header("Overview", { about: `What ${session.tenant} has, and has used.` }),
    await live(readTeam, (team) => drawTeam(team, starts), 15_000),
  ];
}

async function readTeam() {
  const [quota, endpoints] = await Promise.all([get("/v1/quota"), list("/v1/models")]);
  if (!can("manager")) return { quota, endpoints };
  const days = lastDays(quota, 30);
  const [usage, bill] = await Promise.all([list("/admin/usage", { since: days[0] }), get("/admin/bill")]);
  return { quota, endpoints, days, usage, bill };
}

function drawTeam({ quota, endpoints, days, usage, bill }, starts) {
  const shared = endpoints.filter((each) => each.shared).length;
  return [
    tiles(
      allowanceTile(quota),
      ["Endpoints", count(endpoints.length), `${shared} shared, ${endpoints.length - shared} dedicated`],
      usage && [
        "Requests in 30 days",
        count(sum(usage, "requests")),
        `${count(sum(usage, "cache_hits"))} from the cache`,
      ],
      bill && ["Bill this month", amount(bill.total), h("a", { href: link("/bills") }, "See the lines")],
    ),
    starts,
    h("div.halves", usage && card("Tokens in 30 days", tokensChart(usage, days)), endpointsCard(endpoints)),
  ];
}

function endpointsCard(endpoints) {
  const columns = [
    ["Name", (each) => h("span.name", each.id)],
    ["Model", (each) => each.custom_model ?? each.model],
    ["State", (each) => state(each.state)],
    ["", tryLink],
  ];
  const advice = can("operator")
    ? "Add a base model, give it a cluster, and put a shared endpoint on that."
    : "Ask the operator to share one.";
  const none = empty(
    "endpoints",
    "No endpoints yet",
    advice,
    can("operator") && linkButton("Add a base model", link("/models")),
  );
  return card(
    "Endpoints",
    table(endpoints.slice(0, 6), columns, none),
    h("a", { href: link("/catalogue") }, "Catalogue"),
  );
}

function readFleet() {
  return Promise.all([
    list("/admin/machines"),
    get("/admin/replicas", { limit: COUNTED }),
    get("/admin/limit-requests", { state: "pending", limit: COUNTED }),
    list("/v1/models"),
    list("/admin/audit", { limit: 6 }),
  ]);
}

function drawFleet([machines, { data: replicas, has_more }, pending, endpoints, changes]) {
  const alive = machines.filter((each) => each.alive);
  const free = (field) =>
    sum(
      alive.map((each) => each.free),
      field,
    );
  const troubled = replicas.filter((each) => ["failed", "lost", "waiting", "unready"].includes(each.state)).length;
  const ready = replicas.filter((each) => each.state === "ready").length;
  return [
    troubled > 0 &&
      notice(
        `${some(troubled, "replica is", "replicas are")} not serving.`,
        "warn",
        linkButton("See why", link("/machines")),
      ),
    tiles(
      [
        "Machines alive",
        `${alive.length} of ${machines.length}`,
        h("a", { href: link("/machines") }, "See the machines"),
      ],
      [
        "Replicas ready",
        `${count(ready)} of ${count(replicas.length)}`,
        h("a", { href: link("/clusters") }, has_more ? `Of the first ${COUNTED} clusters` : "See the clusters"),
      ],
      [
        "Free cores",
        `${count(free("cpus"))} of ${count(sum(alive, "cpus"))}`,
        `${some(free("gpus"), "GPU")} and ${count(free("memory_gb"))} GB free`,
      ],
      [
        "Increase requests",
        `${pending.data.length}${pending.has_more ? "+" : ""}`,
        h("a", { href: link("/limits") }, pending.data.length ? "Decide them" : "See the limits"),
      ],
    ),
    endpointsCard(endpoints),
    card("Latest changes", changesTable(changes), h("a", { href: link("/audit") }, "Audit log")),
  ];
}
