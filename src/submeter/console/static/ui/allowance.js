// Today's allowance, as every page shows it.

import { get } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { count, moment } from "../lib/format.js";
import { live } from "./live.js";
import { bar } from "./parts.js";

/** A label, a figure and a note, as `tiles` takes them. */
export function allowanceTile({ limit, used, reserved, remaining, resets_at }) {
  if (limit === null) return ["Allowance left today", "No limit", `${count(used)} tokens used`];
  const tone = remaining === 0 ? "bad" : remaining < limit / 5 ? "warn" : "busy";
  const held = reserved ? `, ${count(reserved)} reserved` : "";
  const resets = moment(resets_at, { weekday: "short", hour: "numeric", minute: "2-digit" });
  return [
    "Allowance left today",
    count(remaining),
    h(
      "div.meter",
      bar("Allowance used", used + reserved, limit, tone),
      `${count(used)} of ${count(limit)} tokens used${held}. Resets ${resets}.`,
    ),
  ];
}

export function liveAllowance() {
  const draw = (quota) => {
    const [label, figure, note] = allowanceTile(quota);
    return h(
      "div.tile",
      { role: "group", "aria-label": label },
      h("div.muted", label),
      h("div.figure", figure),
      h("div.note", note),
    );
  };
  return live(() => get("/v1/quota"), draw, 15_000);
}
