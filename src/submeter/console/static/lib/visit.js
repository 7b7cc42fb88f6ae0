// One stay on one page. Its reads, timers and listeners all end when the user leaves.

let controller = new AbortController();

export const visit = {
  get signal() {
    return controller.signal;
  },
};

export function beginVisit() {
  controller.abort();
  controller = new AbortController();
  return controller.signal;
}

/** A path and its query, without the parameters that are empty. */
export function address(path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value != null && value !== "");
  return given.length ? `${path}?${new URLSearchParams(given)}` : path;
}

/** A tag for templates, which keeps a name that holds a slash in one segment. */
export function path(parts, ...names) {
  return String.raw(parts, ...names.map(encodeURIComponent));
}

export function link(page, query) {
  return `#${address(page, query)}`;
}

export function go(page, query) {
  if (location.hash === link(page, query)) return;
  controller.abort();
  location.hash = link(page, query);
}

/** Runs `work` once calls have paused. Its signal is aborted by the next call, so a late answer never wins. */
export function debounced(work, pauseMs = 250) {
  let latest;
  return () => {
    latest?.abort();
    latest = new AbortController();
    const signal = AbortSignal.any([latest.signal, visit.signal]);
    setTimeout(() => signal.aborted || work(signal), pauseMs);
  };
}
