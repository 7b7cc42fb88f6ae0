// Controls that choose a tenant or a file.

import { can, list, upload } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { go } from "../lib/visit.js";
import { suggesting } from "./controls.js";
import { button, failure, notice } from "./parts.js";

/** The names that hold what was typed. There may be too many to read them all. */
export function searching(path) {
  return async (search, signal) => [
    ...new Set((await list(path, { search, limit: 20 }, signal)).map(({ name }) => name)),
  ];
}

/** Narrows one of the operator's pages to a tenant. */
export function tenantFilter(page, query, placeholder = "All tenants") {
  if (!can("operator")) return null;
  const { element, input, read } = suggesting(query.tenant, searching("/admin/tenants"));
  Object.assign(input, { type: "search", placeholder, ariaLabel: "Tenant" });
  const onsubmit = (event) => {
    event.preventDefault();
    go(page, { ...query, tenant: read() });
  };
  return h("form.row.joined", { onsubmit }, element, h("button.button", "Show"));
}

/** A button that opens the browser's own choice of file. */
function fileButton(text, accept, onfile) {
  const onchange = () => {
    const [file] = input.files;
    input.value = "";
    if (file) onfile(file);
  };
  const input = h("input", { type: "file", accept, hidden: true, onchange });
  return [button(text, () => input.click(), { picture: "upload" }), input];
}

/** A button that puts a file's text in `editor`, or in `trouble` why it cannot. */
export function openButton(text, accept, editor, trouble) {
  return fileButton(text, accept, async (file) => {
    try {
      editor.value = new TextDecoder("utf-8", { fatal: true }).decode(await file.arrayBuffer());
      editor.dispatchEvent(new Event("input", { bubbles: true }));
    } catch {
      fill(trouble, notice(`${file.name} is not UTF-8 text. Save it as that, or paste its lines.`, "bad"));
    }
  });
}

/** A control for the id of one of the tenant's files, which can be uploaded on the spot. */
export async function filePicker(purpose, { accept, none = "Choose a file", chosen } = {}) {
  const files = await list("/v1/files", { purpose, limit: 200 });
  const option = (file) => h("option", { value: file.id, selected: file.id === chosen }, file.filename);
  const input = h("select", h("option", { value: "" }, none), files.map(option));
  const status = h("div.stack");
  const send = async (file) => {
    input.value = ""; // A form that is sent meanwhile must not take the earlier file.
    fill(status, h("p.note", { role: "status" }, `Uploading ${file.name}…`));
    try {
      files.unshift(await upload("/v1/files", { purpose, file }));
      input.options.add(option(files[0]), 1);
      input.value = files[0].id;
      fill(status);
    } catch (error) {
      fill(status, failure(error));
    }
    input.dispatchEvent(new Event("input", { bubbles: true }));
  };
  const element = h("div.stack.tight", h("div.row.joined", input, fileButton("Upload", accept, send)), status);
  return {
    element,
    input,
    wide: true,
    read: () => input.value || null,
    file: () => files.find(({ id }) => id === input.value),
  };
}
