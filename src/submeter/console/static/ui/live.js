// A part of a page that follows the server.

import { fill, h, redraw } from "../lib/dom.js";
import { visit } from "../lib/visit.js";
import { failure } from "./parts.js";

/** Makes every live part read again. */
export function changed() {
  dispatchEvent(new Event("changed"));
}

/**
 * Shows `draw(await load())`, and again after each change. `everyMs` is a pause between reads, or gives one for the
 * data. Only news is drawn, so that a selection or a scroll position lasts.
 */
export async function live(load, draw, everyMs = null, signal = visit.signal) {
  const [trouble, content] = [h("div.stack"), h("div.stack")];
  let shown, timer, pauseMs;
  let asked = 0;

  const show = (data) => {
    if (shown !== JSON.stringify(data)) redraw(content, draw(data));
    shown = JSON.stringify(data);
    pauseMs = typeof everyMs === "function" ? everyMs(data) : everyMs;
    fill(trouble);
  };
  const wait = () => {
    clearTimeout(timer);
    const unwatched = () => document.hidden || (document.querySelector("dialog[open]") && !content.closest("dialog"));
    if (pauseMs && !signal.aborted) timer = setTimeout(() => (unwatched() ? wait() : refresh()), pauseMs);
  };
  const refresh = async () => {
    const mine = ++asked;
    try {
      const data = signal.aborted || (await load());
      if (mine === asked && !signal.aborted) show(data);
    } catch (error) {
      if (mine === asked) fill(trouble, failure(error));
    }
    wait();
  };

  show(await load());
  wait();
  addEventListener("changed", refresh, { signal });
  return Object.assign(h("div.stack", trouble, content), { refresh });
}
