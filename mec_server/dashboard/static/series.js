// The plots of a time-series model: a forecast's error by horizon, and a detector's scores.
import { renderChart } from "./charts.js";
import { h } from "./dom.js";
import { formatCount, formatInteger, formatNumber, formatScore } from "./format.js";
import { renderCard } from "./widgets.js";

export function renderHorizonCard(horizons) {
  const buildSeries = (name, key, colour, line) => ({
    name,
    colour,
    line,
    points: horizons.map(({ first_step: first, last_step: last, [key]: y }) => {
      const steps = first === last ? formatCount(last, "step") : `${first} to ${last} steps`;
      return { x: (first + last) / 2, y, tooltip: `${steps} ahead\n${name}: ${formatScore(y)}` };
    }),
  });
  const chart = renderChart({
    label: "Error by horizon",
    series: [
      buildSeries("meta-model", "scaled_mse", "blue", "solid"),
      buildSeries("baseline", "baseline_scaled_mse", "ink", "dashed"),
    ],
    x: { title: "Steps ahead", integer: true, tight: true, from: 1 },
    y: { from: 0 },
  });
  return renderCard("Error by horizon", "Scaled MSE; lower is better", chart);
}

export function renderScoresCard(bins) {
  const sumCounts = (key) => bins.reduce((sum, bin) => sum + bin[key], 0);
  const buildSeries = (name, key, colour) => {
    const total = sumCounts(key);
    const points = bins.flatMap(({ low, high, [key]: count }) => {
      const range = `Score ${formatNumber(low)} to ${formatNumber(high)}`;
      const tooltip = `${range}\n${name}: ${formatInteger(count)} of ${formatInteger(total)}`;
      return [low, high].map((score) => ({ x: Math.log2(score), y: count / total, tooltip }));
    });
    return { name, colour, line: "solid", area: true, points };
  };
  const series = [
    buildSeries(sumCounts("anomalous") ? "normal" : "held-out windows", "normal", "blue"),
    buildSeries("labelled as anomalous", "anomalous", "red"),
  ];
  const top = Math.max(...series.flatMap(({ points }) => points.map(({ y }) => y || 0)));
  const threshold = [0, top].map((y) => ({ x: 0, y }));
  const chart = renderChart({
    label: "Anomaly scores",
    series: [...series, { name: "threshold", colour: "ink", line: "dashed", points: threshold }],
    x: { title: "Score", integer: true, to: 0.5, tick: (power) => formatNumber(2 ** power) },
    y: { from: 0, max: 1, tick: (share) => `${formatNumber(100 * share)}%` },
  });
  const note = h("p.note", "A score above 1 is an alarm. Each board scales its own scores.");
  return renderCard("Anomaly scores", "Share of windows", chart, note);
}
