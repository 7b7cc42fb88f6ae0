import { post } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { some } from "../lib/format.js";
import { checkbox } from "../ui/controls.js";
import { ask } from "../ui/dialogs.js";
import { button, card, empty, failure, header, notice, padded } from "../ui/parts.js";
import { openButton } from "../ui/pickers.js";
import { changesTable } from "./audit.js";

const EXAMPLE = "tenants:\n  - name: support\n    daily_tokens: 50000";

export function configPage() {
  const editor = h("textarea.mono", {
    id: "config",
    rows: 16,
    wrap: "off",
    spellcheck: "false",
    required: true,
    placeholder: EXAMPLE,
  });
  const [prune, plan] = [checkbox(false), h("div.stack")];
  const onsubmit = async (event) => {
    event.preventDefault();
    // An edit meanwhile takes this off the page, so that what is applied is always what is in the editor.
    const shown = h("div.stack", notice("Working out the changes. A new model's files are read first.", "quiet"));
    fill(plan, shown);
    fill(shown, await preview(editor.value, prune.read(), () => fill(plan)).catch(failure));
  };
  const work = padded(
    h(
      "div.field",
      h("label", { for: "config" }, "Config, as YAML or JSON"),
      editor,
      h("p.note", "A field that the last config gave, and this one leaves out, goes back to its default."),
    ),
    h(
      "div.row.spread",
      h(
        "div.row",
        openButton("Open a file", ".yaml,.yml,.json", editor, plan),
        h("label.check", prune.element, "Delete what it does not name"),
      ),
      h("button.button.primary", "Show the changes"),
    ),
  );
  return [
    header("Configuration", {
      about: "Apply tenants, shapes, models, clusters and endpoints together, as `submeter apply` does.",
    }),
    card(null, h("form", { onsubmit, oninput: () => fill(plan) }, work)),
    plan,
  ];
}

async function preview(text, prune, then) {
  const config = new Blob([text], { type: "application/yaml" });
  const { data: changes } = await post("/admin/apply", config, { prune, dry_run: true });
  const deleted = changes.filter(({ action }) => action === "delete").length;
  const apply = () =>
    ask(`Apply ${some(changes.length, "change")}?`, {
      about: deleted ? `This deletes ${some(deleted, "record")}.` : "Either all of them are made, or none.",
      action: "Apply",
      danger: deleted > 0,
      submit: () => post("/admin/apply", config, { prune }),
      done: "Applied the config.",
      then,
    });
  const none = empty("config", "Nothing to change", "The server already has all of this.");
  return card(
    "Changes",
    changesTable(changes, none),
    changes.length > 0 && button("Apply", apply, { kind: "primary" }),
  );
}
