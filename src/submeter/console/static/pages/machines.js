import { get, list } from "../lib/api.js";
import { fill, h, prose } from "../lib/dom.js";
import { moment } from "../lib/format.js";
import { path } from "../lib/visit.js";
import { tell } from "../ui/dialogs.js";
import { live } from "../ui/live.js";
import { badge, card, empty, header, meter, rowButton, state, twoLines } from "../ui/parts.js";
import { linkTo, ownerColumn } from "../ui/records.js";
import { listing, table } from "../ui/table.js";

export async function machinesPage() {
  const load = () => Promise.all([list("/admin/machines"), list("/admin/gateways")]);
  const replicas = await listing("/admin/replicas", {
    title: "Replicas",
    columns: replicaColumns(),
    whenEmpty: noReplicas(),
    search: "clusters",
    everyMs: 3000,
  });
  return [
    header("Machines", { about: "Where replicas run, and the gateways in front of them." }),
    await live(load, (data) => draw(data, replicas), 3000),
  ];
}

function draw([machines, gateways], replicas) {
  const held = (field, unit) => (machine) =>
    machine[field] ? meter(`${unit} held`, machine[field] - machine.free[field], machine[field], unit) : "None";
  const ofMachines = [
    ["Name", (machine) => h("span.name", machine.name)],
    ["State", (machine) => state(machine.alive ? "alive" : "lost")],
    ["Cores held", held("cpus", "cores")],
    ["GPUs held", held("gpus", "GPUs")],
    ["Memory held", held("memory_gb", "GB")],
  ];
  const ofGateways = [
    ["Gateway", (gateway) => h("div.row", h("span.mono", gateway.id), gateway.leader && badge("Leader", "busy"))],
    ["Host", (gateway) => gateway.host],
    ["Process", (gateway) => gateway.pid],
    ["Started", (gateway) => moment(gateway.started_at)],
  ];
  return [card("Machines", table(machines, ofMachines)), replicas, card("Gateways", table(gateways, ofGateways))];
}

export const noReplicas = () => empty("machines", "No replicas", "A cluster starts one for each copy of its model.");

export function replicaColumns() {
  return [
    [
      "Cluster",
      (replica) =>
        twoLines(linkTo("cluster", { name: replica.cluster, tenant: replica.tenant }), h("span.mono", replica.id)),
    ],
    ownerColumn(),
    ["Model", (replica) => replica.model],
    ["State", (replica) => twoLines(state(replica.state), replica.reason && prose(replica.reason))],
    ["Machine", (replica) => replica.machine],
    ["", (replica) => rowButton("Log", `of ${replica.id}`, () => showLog(replica))],
  ];
}

/** It follows the log while it is open. */
async function showLog({ id, cluster }) {
  const [closed, shown] = [new AbortController(), h("pre.log.log-end", { tabindex: 0 })];
  const draw = ({ log }) =>
    log
      ? fill(shown, log)
      : empty("files", "Nothing logged", "The replica has written nothing. A remote model has no log here.");
  await tell(
    `Log of a replica of ${cluster}`,
    await live(() => get(path`/admin/replicas/${id}/log`), draw, 2000, closed.signal),
  );
  closed.abort();
}
