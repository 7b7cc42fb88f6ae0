// The server's own description of its API. Forms are made from it, so a new field needs no change here.

import { call } from "./api.js";

let description;

export async function openapi() {
  return (description ??= inlined(await call("GET", "/openapi.json")));
}

export async function bodySchema(method, path) {
  return (await openapi()).paths[path][method].requestBody.content["application/json"].schema;
}

/** With references replaced, and a union with null turned into `nullable`. */
function inlined(whole) {
  const walk = (node, within) => {
    if (Array.isArray(node)) return node.map((each) => walk(each, within));
    if (node === null || typeof node !== "object") return node;
    const { $ref, anyOf, ...rest } = node;
    const own = Object.fromEntries(Object.entries(rest).map(([name, value]) => [name, walk(value, within)]));
    if ($ref && !within.includes($ref)) {
      return { ...walk(whole.components.schemas[$ref.split("/").at(-1)], [...within, $ref]), ...own };
    }
    if (!anyOf) return own;
    const kinds = walk(
      anyOf.filter((kind) => kind.type !== "null"),
      within,
    );
    return { ...(kinds.length > 1 ? { anyOf: kinds } : kinds[0]), ...own, nullable: kinds.length < anyOf.length };
  };
  return { info: whole.info, paths: walk(whole.paths, []) };
}
