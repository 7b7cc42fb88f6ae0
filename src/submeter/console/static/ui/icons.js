// Line drawings on a grid of 24.

import { svg } from "../lib/dom.js";

const PATHS = {
  overview: "M4 4h7v9H4zM15 4h5v5h-5zM15 13h5v7h-5zM4 17h7v3H4z",
  catalogue: "M12 3l8 4.5v9L12 21l-8-4.5v-9zM4 7.5l8 4.5 8-4.5M12 12v9",
  playground: "M4 5h16v11H10l-4 4v-4H4zM8 9h8M8 12h5",
  prompt: "M4 5h16v14H4zM4 10h16M4 14.5h16M10 5v14",
  embeddings: "M4 4v16h16M9 14h.1M12 9h.1M16 13h.1M18 6h.1M13 16h.1",
  files: "M6 3h8l4 4v14H6zM14 3v4h4M9 12h6M9 16h6",
  batches: "M12 4l9 4-9 4-9-4zM3 12l9 4 9-4M3 16l9 4 9-4",
  tuning: "M4 7h9M17 7h3M4 17h3M11 17h9M13 4h4v6h-4zM7 14h4v6H7z",
  "custom-models": "M11 4l2 6 6 2-6 2-2 6-2-6-6-2 6-2zM19 3v4M17 5h4",
  clusters: "M4 4h16v7H4zM4 13h16v7H4zM8 7.5h.1M8 16.5h.1",
  endpoints: "M9 3v5M15 3v5M6 8h12v4a6 6 0 0 1-12 0zM12 18v3",
  limits: "M5 19a9 9 0 1 1 14 0M12 14l4-5",
  keys: "M11 13a4.5 4.5 0 1 0 0 .1M10 10.5L17 4l3 3M14.5 6.5L17 9",
  usage: "M5 20v-7M10 20V5M15 20v-10M20 20v-4",
  bills: "M6 3h12v18l-3-2-3 2-3-2-3 2zM9 8h6M9 12h6",
  audit: "M12 3a9 9 0 1 0 .1 0M12 7v5l3 2",
  tenants: "M9 4a3.5 3.5 0 1 0 .1 0M3 20a6 6 0 0 1 12 0M16 4.5a3.5 3.5 0 0 1 0 6M18 15a6 6 0 0 1 3 5",
  models: "M5 6c0-4 14-4 14 0s-14 4-14 0v12c0 4 14 4 14 0V6M5 12c0 4 14 4 14 0",
  prices: "M4 4h8l9 9-8 8-9-9zM8.5 8.5h.1",
  machines: "M7 7h10v10H7zM10 3v4M14 3v4M10 17v4M14 17v4M3 10h4M3 14h4M17 10h4M17 14h4",
  config: "M9 4c-4 0 0 8-5 8 5 0 1 8 5 8M15 4c4 0 0 8 5 8-5 0-1 8-5 8",
  api: "M8 7l-5 5 5 5M16 7l5 5-5 5M13.5 5l-3 14",
  menu: "M4 6h16M4 12h16M4 18h16",
  theme: "M20 14.5A8.5 8.5 0 1 1 9.5 4 7 7 0 0 0 20 14.5z",
  close: "M6 6l12 12M18 6L6 18",
  add: "M12 5v14M5 12h14",
  upload: "M12 16V4M7 9l5-5 5 5M4 20h16",
  download: "M12 4v12M7 11l5 5 5-5M4 20h16",
  search: "M10.5 4a6.5 6.5 0 1 0 .1 0M15.5 15.5L20 20",
};

export function icon(name) {
  return svg("svg.icon", { viewBox: "0 0 24 24", "aria-hidden": "true" }, svg("path", { d: PATHS[name] }));
}
