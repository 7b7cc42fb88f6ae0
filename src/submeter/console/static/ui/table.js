// Tables, and lists that the server gives a page at a time.

import { get } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { count, NONE } from "../lib/format.js";
import { debounced } from "../lib/visit.js";
import { live } from "./live.js";
import { button, card, empty } from "./parts.js";

const PAGE_ROWS = 50;
const DRAWN_ROWS = 200;

/** A column is `[title, row => cell, class]`, or false to leave it out. One with no title holds buttons. */
export function table(rows, given, whenEmpty) {
  if (!rows.length && whenEmpty) return whenEmpty;
  const columns = given.filter(Boolean);
  const heading = ([title, , kind]) => h("th", { scope: "col", class: kind }, title || h("span.unseen", "Actions"));
  const cell = (row, [title, read, kind]) =>
    h("td", { class: title ? kind : "actions", "data-label": title }, h("div", read(row) ?? NONE));
  const body = h("tbody");
  const extend = () => {
    const next = rows.slice(body.rows.length, body.rows.length + DRAWN_ROWS);
    body.append(
      ...next.map((row) =>
        h(
          "tr",
          columns.map((column) => cell(row, column)),
        ),
      ),
    );
    told.textContent = `${count(body.rows.length)} of ${count(rows.length)} rows`;
    more.hidden = body.rows.length === rows.length;
  };
  const told = h("span.muted");
  const more = h("div.pager", told, button("Show more", extend, { kind: "small" }));
  extend();
  return h("div", h("div.scrolls", h("table", h("thead", h("tr", columns.map(heading))), body)), more);
}

/** Reads one page of `path`. `draw` is given the answer and, if there are other pages, the buttons that turn it. */
export async function paged(path, query, draw, everyMs) {
  let cursors = [];
  const turn = (to) => {
    cursors = to;
    return region.refresh();
  };
  const load = async () => {
    try {
      return { ...(await get(path, { ...query, limit: PAGE_ROWS, after: cursors.at(-1) })), query, cursors };
    } catch (error) {
      if (error.param !== "after") throw error;
      cursors = cursors.slice(0, -1); // The row that this page followed has been deleted.
      return load();
    }
  };
  const step = (text, possible, to) =>
    Object.assign(
      button(text, () => turn(to()), { kind: "small" }),
      { disabled: !possible },
    );
  const pager = (answer) =>
    h(
      "nav.pager",
      { "aria-label": "Pages" },
      h("span.muted", `Page ${answer.cursors.length + 1}`),
      step("Previous", answer.cursors.length, () => answer.cursors.slice(0, -1)),
      step("Next", answer.has_more, () => [
        ...answer.cursors,
        answer.last_tenant ?? answer.last_cluster ?? answer.data.at(-1).id,
      ]),
    );
  const region = await live(
    load,
    (answer) => draw(answer, answer.has_more || answer.cursors.length ? pager(answer) : null),
    everyMs,
  );
  return Object.assign(region, { restart: () => turn([]) });
}

/** A card with a paged table. `search` is the noun for a box that narrows it. */
export async function listing(path, { title, query = {}, columns, whenEmpty, search, actions, everyMs }) {
  const nothing = () =>
    search && query.search ? empty("search", "Nothing matches", "Try a shorter part of the name.") : whenEmpty;
  const region = await paged(
    path,
    query,
    (answer, pager) => h("div", table(answer.data, columns, nothing()), pager),
    everyMs,
  );
  const narrow = debounced(() => {
    query.search = box.value.trim();
    region.restart();
  });
  const box =
    search &&
    h("input", { type: "search", placeholder: `Search ${search}`, "aria-label": `Search ${search}`, oninput: narrow });
  return card(title, region, (box || actions) && [box, actions]);
}
