// Charts, drawn as SVG at the width that they have. The pointer or the arrow keys put a point's values in the legend.

import { fill, h, svg } from "../lib/dom.js";
import { compact, count, NONE } from "../lib/format.js";

const HEIGHT = 220;
const MARGIN = { top: 12, right: 32, bottom: 26, left: 48 };

/**
 * A series is `{name, points: [[x, y], ...], steps, dots, area}`, with x rising. With `bars`, all have the same
 * x values and are stacked. `x` and `y` turn values into text.
 */
export function chart(title, series, { x: xText = count, y: yText = count, tick = compact, bars, ceiling } = {}) {
  const xs = [...new Set(series.flatMap(({ points }) => points.map(([x]) => x)))].sort((a, b) => a - b);
  const heights = bars
    ? xs.map((_, index) => series.reduce((total, { points }) => total + points[index][1], 0))
    : series.flatMap(({ points }) => points.map(([, y]) => y));
  const ticks = roundTicks(ceiling ?? heights.reduce((a, b) => Math.max(a, b), 0) * 1.05);
  const [picture, legend] = [
    svg("svg", { height: HEIGHT, "aria-hidden": "true" }),
    h("figcaption", { "aria-live": "polite" }),
  ];
  const cursor = svg("line.cursor", { y1: MARGIN.top, y2: HEIGHT - MARGIN.bottom });
  const toY = (y) => HEIGHT - MARGIN.bottom - (y / ticks.at(-1)) * (HEIGHT - MARGIN.top - MARGIN.bottom);
  let toX, pointed;

  const point = (index) => {
    pointed = index;
    const valueIn = ({ points }) => points.find(([x]) => x === xs[index])?.[1];
    const entry = (each, number) =>
      h(
        `span.series-${number}`,
        h("i"),
        each.name,
        index != null && h("b", valueIn(each) == null ? NONE : yText(valueIn(each))),
      );
    fill(legend, series.map(entry), index != null && h("span.muted", xText(xs[index])));
    cursor.setAttribute("transform", `translate(${index == null ? -10 : toX(xs[index])})`);
  };
  const draw = (width) => {
    const room = width - MARGIN.left - MARGIN.right;
    const [span, slot] = [xs.at(-1) - xs[0], bars ? room / xs.length : 0];
    toX = (x) => MARGIN.left + slot / 2 + (span ? (x - xs[0]) / span : 0.5) * (room - slot);
    const grid = ticks.map((y) => [
      svg("line.grid", { x1: MARGIN.left, x2: width - MARGIN.right, y1: toY(y), y2: toY(y) }),
      svg("text", { x: MARGIN.left - 8, y: toY(y) + 4, "text-anchor": "end" }, tick(y)),
    ]);
    const labelWidth = xText(xs.at(-1)).length * 7;
    const labels = spaced(xs, toX, labelWidth + 28).map((x) =>
      svg("text", { x: Math.min(toX(x), width - labelWidth / 2), y: HEIGHT - 6, "text-anchor": "middle" }, xText(x)),
    );
    const marks = bars
      ? stacks(series, toX, toY, Math.min(slot * 0.7, 40))
      : series.map((each) => line(each, toX, toY));
    fill(
      picture,
      grid,
      labels,
      marks.map((each, number) => svg(`g.series-${number}`, each)),
      cursor,
    );
    point(pointed);
  };
  const onpointermove = (event) => {
    const away = (x) => Math.abs(toX(x) - (event.clientX - picture.getBoundingClientRect().left));
    point(xs.reduce((best, x, index) => (away(x) < away(xs[best]) ? index : best), 0));
  };
  const onkeydown = ({ key }) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
    if (step) point(Math.min(Math.max((pointed ?? xs.length) + step, 0), xs.length - 1));
  };
  const leave = () => point(null);
  const events = { onpointermove, onkeydown, onpointerleave: leave, onblur: leave };
  const figure = h("figure.chart", { tabindex: 0, "aria-label": title, ...events }, legend, picture);
  draw(600);
  new ResizeObserver(
    ([{ contentRect }]) => contentRect.width && requestAnimationFrame(() => draw(contentRect.width)),
  ).observe(figure);
  return figure;
}

/** From zero, by a round step, to the first that is not under `top`. */
function roundTicks(top) {
  const rough = (top || 4) / 4;
  const step = [1, 2, 2.5, 5, 10]
    .map((each) => each * 10 ** Math.floor(Math.log10(rough)))
    .find((each) => each >= rough);
  return Array.from({ length: Math.ceil((rough * 4) / step) + 1 }, (_, index) => index * step);
}

/** The values whose labels have room, counted back from the latest. */
function spaced(xs, toX, gap) {
  const chosen = [];
  for (const x of xs.toReversed()) if (!chosen.length || toX(chosen.at(-1)) - toX(x) >= gap) chosen.push(x);
  return chosen;
}

function line({ points, steps, dots, area }, toX, toY) {
  if (!points.length) return [];
  const d = points
    .map(([x, y], index) => (!index ? `M${toX(x)} ${toY(y)}` : steps ? `H${toX(x)}V${toY(y)}` : `L${toX(x)} ${toY(y)}`))
    .join("");
  return [
    area && svg("path.area", { d: `${d}V${toY(0)}H${toX(points[0][0])}Z` }),
    svg("path.line", { d }),
    (dots || points.length === 1) && points.map(([x, y]) => svg("circle", { cx: toX(x), cy: toY(y), r: 3.5 })),
  ];
}

function stacks(series, toX, toY, width) {
  const tops = series[0].points.map(() => 0);
  const block = ([x, y], index) =>
    svg("rect", { x: toX(x) - width / 2, y: toY((tops[index] += y)), width, height: toY(0) - toY(y), rx: 1.5 });
  return series.map(({ points }) => points.map(block));
}
