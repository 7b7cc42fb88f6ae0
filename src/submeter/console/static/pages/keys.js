import { call, can, list, post, session } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { moment } from "../lib/format.js";
import { bodySchema } from "../lib/openapi.js";
import { path } from "../lib/visit.js";
import { ask, tell } from "../ui/dialogs.js";
import { buildForm } from "../ui/form.js";
import { live } from "../ui/live.js";
import { addButton, badge, card, copyable, empty, header, notice, rowButton } from "../ui/parts.js";
import { tenantFilter } from "../ui/pickers.js";
import { table } from "../ui/table.js";

export async function keysPage(query) {
  const tenant = can("operator") ? query.tenant : session.tenant;
  return [
    header("Keys", {
      about: "A key is stored only as a hash, so it is shown once.",
      actions: tenantFilter("/keys", query, "Tenant"),
    }),
    tenant
      ? await keysCard(tenant)
      : card(null, empty("keys", "Choose a tenant", "Keys belong to a tenant. Type its name above.")),
  ];
}

export async function keysCard(tenant) {
  const place = path`/admin/tenants/${tenant}/keys`;
  const own = ({ name }) => !can("operator") && name === session.name;
  const revoke = (key) =>
    ask(`Revoke the key ${key.name}?`, {
      about: `Whatever uses it is refused at once${own(key) ? ", and you will be signed out" : ""}.`,
      action: "Revoke",
      danger: true,
      submit: () => call("DELETE", place + path`/${key.name}`),
      done: `Revoked ${key.name}.`,
    });
  const columns = [
    ["Name", (key) => h("div.row", h("span.name", key.name), own(key) && badge("This session", "busy"))],
    ["Role", (key) => badge(key.role)],
    ["Created", (key) => moment(key.created_at)],
    ["Expires", (key) => (key.expires_at ? moment(key.expires_at) : "Never")],
    ["", (key) => rowButton("Revoke", key.name, () => revoke(key), "danger")],
  ];
  const none = empty(
    "keys",
    "No keys yet",
    "A user's key calls models. A manager's also runs the tenant's keys and clusters.",
  );
  return card(
    `Keys of ${tenant}`,
    await live(
      () => list(place),
      (keys) => table(keys, columns, none),
    ),
    addButton("Create key", () => createKey(place)),
  );
}

async function createKey(place) {
  const touches = {
    name: { placeholder: "Automatic" },
    expires_at: { hint: "In your own time zone. Leave it empty for never." },
  };
  const form = buildForm(await bodySchema("post", "/admin/tenants/{tenant}/keys"), { touches });
  const made = await ask("Create key", { form, submit: () => post(place, form.given()) });
  if (made)
    tell(`The key ${made.name}`, [notice("Copy it now. It will not be shown again.", "warn"), copyable(made.key)]);
}
