// The pieces that pages are made of.

import { fill, h, prose } from "../lib/dom.js";
import { count, NONE, words } from "../lib/format.js";
import { link } from "../lib/visit.js";
import { icon } from "./icons.js";

const TONES = {
  good: ["ready", "succeeded", "completed", "approved", "alive", "create"],
  busy: ["starting", "running", "validating", "in_progress", "finalizing", "update"],
  warn: ["waiting", "unready", "queued", "pending", "paused", "cancelling", "draining", "deprecated", "expired"],
  bad: ["failed", "lost", "declined", "delete"],
};

/** `back` is the title and path of the list that the page belongs to. */
export function header(title, { about, actions, back, status } = {}) {
  return h(
    "header.page-header",
    h(
      "div",
      back && h("a.back", { href: link(back[1]) }, `← ${back[0]}`),
      h("div.row", h("h1", { tabindex: -1 }, title), status),
      about ? h("p.muted", prose(about)) : null,
    ),
    h("div.row", actions),
  );
}

export function card(title, content, actions) {
  return h(
    "section.card",
    (title || actions) && h("div.card-header", title && h("h2", title), h("div.row", actions)),
    content,
  );
}

export function padded(...content) {
  return h("div.padded.stack", content);
}

/** `kind` is a class or several, such as `primary` or `small.danger`. `label` tells a row's button from its twins. */
export function button(text, onclick, { kind, picture, label } = {}) {
  const selector = kind ? `button.button.${kind}` : "button.button";
  return h(selector, { type: "button", onclick, "aria-label": label }, picture && icon(picture), text);
}

export function addButton(text, onclick, picture = "add") {
  return button(text, onclick, { kind: "primary", picture });
}

export function rowButton(text, name, onclick, kind = "plain") {
  return button(text, onclick, { kind: `small.${kind}`, label: `${text} ${name}` });
}

export function linkButton(text, href) {
  return h("a.button", { href }, text);
}

export function download(text, href, name = "") {
  return h("a.button", { href, download: name }, icon("download"), text);
}

export function badge(text, tone = "quiet") {
  return h(`span.badge.${tone}`, text);
}

export function state(name) {
  return badge(words(name), `dotted.${Object.keys(TONES).find((tone) => TONES[tone].includes(name)) ?? "quiet"}`);
}

export function notice(text, tone = "busy", ...more) {
  return h(`div.notice.${tone}`, { role: tone === "bad" ? "alert" : "status" }, h("p", prose(text)), more);
}

/** Leaving a page aborts its reads, which is nobody's fault. */
export function failure(error) {
  return error.name === "AbortError" ? null : notice(error.message, "bad");
}

export function empty(picture, title, text, action) {
  return h("div.empty", icon(picture), h("h3", title), h("p.muted", prose(text)), action);
}

export function tiles(...given) {
  const tile = ([label, value, more]) =>
    h("div.tile", h("div.muted", label), h("div.figure", value), h("div.note", more));
  return h("div.tiles", given.filter(Boolean).map(tile));
}

/** Pairs of a label and a value. */
export function facts(...pairs) {
  return h(
    "dl.facts",
    pairs.filter(Boolean).map(([label, value]) => h("div", h("dt", label), h("dd", value ?? NONE))),
  );
}

export function bar(label, value, max, tone = "busy") {
  return h(`progress.${tone}`, { max: max || 1, value, "aria-label": label });
}

export function meter(label, used, limit, unit) {
  return h("div.meter", bar(label, used, limit), h("span", `${count(used)} of ${count(limit)} ${unit}`));
}

export function twoLines(first, second) {
  return h("div", h("div", first), second ? h("div.note", second) : null);
}

/** Text to copy. Browsers offer the clipboard only over HTTPS or on localhost; elsewhere it is left selected. */
export function copyable(text) {
  const shown = h("pre", { tabindex: 0 }, text);
  const copy = async () => {
    getSelection().selectAllChildren(shown);
    await navigator.clipboard?.writeText(text);
    fill(control, navigator.clipboard ? "Copied" : "Selected");
  };
  const control = button("Copy", copy, { kind: "small" });
  return h("div.copyable", shown, control);
}

/** One of several buttons is pressed. `options` maps each value to its text. */
export function switcher(label, options, chosen, onchoose) {
  const choose = (value, pressed) => {
    for (const each of buttons) each.setAttribute("aria-pressed", each === pressed);
    onchoose(value);
  };
  const buttons = Object.entries(options).map(([value, text]) =>
    h(
      "button",
      {
        type: "button",
        "aria-pressed": String(value === String(chosen)),
        onclick: (event) => choose(value, event.target),
      },
      text,
    ),
  );
  return h("div.switcher", { role: "group", "aria-label": label }, buttons);
}
