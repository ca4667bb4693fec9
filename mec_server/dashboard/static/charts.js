// SVG charts. Each series is one path, so the DOM size is independent of the point count.
import { h, createPlot, svg } from "./dom.js";
import { formatNumber } from "./format.js";

const DIGIT_WIDTH = 7; // upper bound for an axis label, in pixels
const roundPixels = (number) => Math.round(number * 10) / 10;

const MARKER_PATHS = {
  dot: (x, y, r) => `M${x - r} ${y}a${r} ${r} 0 1 0 ${2 * r} 0a${r} ${r} 0 1 0 ${-2 * r} 0`,
  cross: (x, y, r) => `M${x - r} ${y - r}l${2 * r} ${2 * r}m0 ${-2 * r}l${-2 * r} ${2 * r}`,
  diamond: (x, y) => `M${x} ${y - 8}l8 8l-8 8l-8 -8z`,
};
MARKER_PATHS.ring = MARKER_PATHS.dot;

/** Returns about `count` round tick values that span `values`, `axis.from` and `axis.to`. */
function computeTicks(values, axis, count) {
  const allValues = [...values, axis.from, axis.to].filter((value) => value != null);
  let [low, high] = [Math.min(...allValues), Math.max(...allValues)];
  if (high - low <= 1e-4 * Math.abs(high)) {
    const margin = Math.abs(high) / 10 || 1;
    [low, high] = [low === axis.from ? low : low - margin, high + margin];
  }
  high = Math.min(high, axis.max ?? Infinity);
  // Labels have three significant digits, so a finer step would repeat them.
  const resolution = axis.integer ? 1 : 10 ** (Math.floor(Math.log10(Math.max(-low, high))) - 2);
  const minStep = Math.max((high - low) / Math.max(count, 1), resolution);
  const power = 10 ** Math.floor(Math.log10(minStep));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= minStep * 0.999);
  if (!axis.tight)
    [low, high] = [Math.floor(low / step + 1e-9) * step, Math.ceil(high / step - 1e-9) * step];
  high = Math.min(high, axis.max ?? Infinity);
  const ticks = [];
  for (let n = Math.ceil(low / step - 1e-9); n <= high / step + 1e-9; n++) ticks.push(n * step);
  const label = (tick) => (axis.tick ?? String)(Number(tick.toPrecision(10)));
  return { low, high, ticks: axis.hideTicks ? [] : ticks, label };
}

function buildAxes(width, height, points, x, y) {
  const yAxis = computeTicks(
    points.map((point) => point.y),
    y,
    height / 44,
  );
  const xAxis = computeTicks(
    points.map((point) => point.x),
    x,
    width / 85,
  );
  const getLabelWidth = (axis) =>
    DIGIT_WIDTH * Math.max(0, ...axis.ticks.map((t) => axis.label(t).length));
  const [left, right] = [getLabelWidth(yAxis) + 10, width - Math.max(8, getLabelWidth(xAxis) / 2)];
  const [top, bottom] = [y.title ? 26 : 8, height - (x.hideTicks ? 4 : 20) - (x.title ? 18 : 0)];
  const createScale = (axis, from, to) => (value) =>
    roundPixels(from + ((value - axis.low) / (axis.high - axis.low)) * (to - from));
  const [toX, toY] = [createScale(xAxis, left, right), createScale(yAxis, bottom, top)];
  const drawText = (label, x, y, anchor) => svg("text", { x, y, "text-anchor": anchor }, label);
  const parts = [
    svg("path", {
      class: "grid",
      d: yAxis.ticks.map((t) => `M${left} ${toY(t)}H${right}`).join(""),
    }),
    yAxis.ticks.map((tick) => drawText(yAxis.label(tick), left - 7, toY(tick) + 4, "end")),
    xAxis.ticks.map((tick) => drawText(xAxis.label(tick), toX(tick), bottom + 16, "middle")),
    x.title && drawText(x.title, (left + right) / 2, height - 4, "middle"),
    y.title && drawText(y.title, 0, 12, "start"),
  ];
  return { toX, toY, parts, bottom, left, right };
}

function drawSeries(
  { points, colour, mark, line, area, bars },
  { toX, toY, bottom, left, right },
  pointCount,
) {
  const positions = points.map((point) => [toX(point.x), toY(point.y)]);
  const drawPath = (kind, d) => svg("path", { class: `${kind} ${colour}`, d });
  const linePath = `M${positions.join("L")}`;
  const shape = mark ?? (positions.length === 1 && !bars && "dot");
  const radius = pointCount > 300 ? 2 : 3.5;
  const thickness = Math.min(22, Math.max(0.5, (0.7 * (right - left)) / (pointCount + 1)));
  const buildBarPath = ([x, y]) => `M${x - thickness / 2} ${bottom}V${y}h${thickness}V${bottom}z`;
  const drawLabel = ([x, y], index) =>
    points[index].label &&
    svg("text", { x, y: y - 11, "text-anchor": "middle" }, points[index].label);
  return [
    positions.map(drawLabel),
    area && drawPath("area", `${linePath}V${bottom}H${positions[0][0]}z`),
    line && drawPath(`line ${line}`, linePath),
    bars && drawPath("bars", positions.map(buildBarPath).join("")),
    shape &&
      drawPath(
        `mark ${shape}`,
        positions.map(([x, y]) => MARKER_PATHS[shape](x, y, radius)).join(""),
      ),
  ];
}

function renderLegendItem({ name, colour, line, mark, bars }) {
  const sample = line
    ? svg("path", { class: `line ${line} ${colour}`, d: "M1 6h18" })
    : bars
      ? svg("path", { class: `bars ${colour}`, d: "M6 1h8v11h-8z" })
      : svg("path", { class: `mark ${mark} ${colour}`, d: MARKER_PATHS[mark](10, 6, 3.5) });
  return h(
    "span",
    svg("svg", { width: 20, height: 18, viewBox: "0 -3 20 18", "aria-hidden": "true" }, sample),
    name,
  );
}

/**
 * Renders a chart.
 * A series has `points` of `{x, y, tooltip, label}`, a `colour`, and a `line`, a `mark` or `bars`.
 * An axis may have a `title`, a `tick` formatter, values `from` and `to` that it must include,
 * a `max` that it must not exceed, and the flags `integer`, `tight` (the range is not rounded outwards) and `hideTicks`.
 */
export function renderChart({
  label,
  series,
  x = {},
  y = {},
  height = 190,
  empty = "No data yet.",
}) {
  const isFinitePoint = (point) => Number.isFinite(point.x) && Number.isFinite(point.y);
  const visibleSeries = series
    .map((entry) => ({ ...entry, points: entry.points.filter(isFinitePoint) }))
    .filter((entry) => entry.points.length);
  const points = visibleSeries.flatMap((entry) => entry.points);
  if (!points.length) return h("p.empty", empty);
  const paint = (width) => {
    const axes = buildAxes(
      width,
      height,
      points,
      { tick: formatNumber, ...x },
      { tick: formatNumber, ...y },
    );
    const getTooltip = (px, py) => {
      // On a curve, x dominates the distance.
      const yWeight = visibleSeries[0].line || visibleSeries[0].bars ? 0.1 : 1;
      const getDistance = (p) => Math.hypot(axes.toX(p.x) - px, yWeight * (axes.toY(p.y) - py));
      const nearest = points
        .filter((p) => p.tooltip)
        .reduce((a, b) => (getDistance(b) < getDistance(a) ? b : a));
      return { x: axes.toX(nearest.x), y: axes.toY(nearest.y), text: nearest.tooltip };
    };
    const seriesElements = visibleSeries.map((entry) => drawSeries(entry, axes, points.length));
    return svg(
      "svg",
      { width, height, role: "img", "aria-label": label, getTooltip },
      axes.parts,
      seriesElements,
    );
  };
  const namedSeries = visibleSeries.filter((entry) => entry.name);
  return h(
    "figure",
    createPlot(paint),
    namedSeries.length > 0 && h("figcaption.legend", namedSeries.map(renderLegendItem)),
  );
}
