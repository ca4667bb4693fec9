// A model's quality: its metrics beside those of a naive predictor, and the task's own results.
import { renderConfusionCard } from "./confusion.js";
import { h } from "./dom.js";
import {
  capitalise,
  formatCount,
  formatInteger,
  formatPercent,
  getScoreFormatter,
} from "./format.js";
import { renderHorizonCard, renderScoresCard } from "./series.js";
import { paginateRows, renderCard, renderTable } from "./widgets.js";

/** Returns a notice if the model did not beat the baseline, and one if a site was screened out. */
export const renderModelWarnings = (model) => [
  model?.warning && h("p.notice", `This model is ${model.warning}.`),
  model?.site_warning && h("p.notice", `${capitalise(model.site_warning)}.`),
];

/** Returns the 95% interval of a noisy score and the baseline's score, where they are known. */
export function describeScoreContext(job, { metrics, quality }) {
  const format = getScoreFormatter(job);
  const [low, high] = ["low", "high"].map((end) => metrics?.[`${job.metric}_${end}`]);
  const baseline = quality?.baseline?.[job.metric];
  const parts = [
    low != null && `${format(low)} to ${format(high)}`,
    baseline != null && `baseline ${format(baseline)}`,
  ];
  return parts.filter(Boolean).join("; ");
}

/** Returns the round and the example count that a model's scores are from, or "" without scores. */
export function describeEvaluation({ metrics, quality, evaluated_round: round }) {
  if (Object.keys(metrics ?? {}).length === 0) return "";
  const examples = formatCount(quality.examples, "held-out example");
  const suffix = quality.examples ? `, ${quality.is_noisy ? "about " : ""}${examples}` : "";
  return `Round ${formatInteger(round)}${suffix}`;
}

function describeBaseline(job, { quality }, keys) {
  const noise = "These figures have privacy noise; the ranges are 95% intervals.";
  const sentences = [quality.is_noisy && noise];
  if (Object.keys(quality.baseline ?? {}).length > 0)
    sentences.push(`The baseline ${job.baseline_description}.`);
  else if (["grouped", "sealed"].includes(keys.protection) && job.state !== "done")
    sentences.push("With secure aggregation, only the last round has a baseline and all metrics.");
  return sentences.filter(Boolean).join(" ");
}

function renderMetricsCard(model, rows, note) {
  const buildColumn = (heading, key) =>
    rows.some((row) => row[key]) && [heading, (row) => row[key] || "–", "number"];
  const columns = [
    ["Metric", (row) => capitalise(row.label), "title"],
    buildColumn("Meta-model", "value"),
    buildColumn("Range", "interval"),
    buildColumn("Baseline", "baseline"),
    buildColumn("Personalised", "personal"),
  ];
  const table = renderTable(columns, rows, "compact");
  return renderCard("Metrics", describeEvaluation(model), table, note && h("p.note", note));
}

function renderClassesCard({ classes, is_noisy: isNoisy }) {
  const [visibleClasses, pager] = paginateRows(classes, "classes", 10);
  const formatRange = (row) =>
    row.recall == null
      ? "–"
      : `${formatPercent(row.recall_low)} to ${formatPercent(row.recall_high)}`;
  const formatPrecision = (row) =>
    formatPercent(row.predicted ? row.correct / row.predicted : null);
  const columns = [
    ["Class", (row) => row.name, "title"],
    ["Examples", (row) => formatInteger(row.examples), "number"],
    ["Recall", (row) => formatPercent(row.recall), "number"],
    isNoisy ? ["Range", formatRange, "number"] : ["Precision", formatPrecision, "number"],
  ];
  const table = renderTable(columns, visibleClasses, "compact");
  return renderCard("Classes", "Lowest recall first", table, pager);
}

/** `scoreCard` is the learning curve, which goes beside the metrics. */
export function renderQualityCards({ job, keys, metric_rows: metricRows }, model, scoreCard) {
  const { quality } = model;
  const note = describeBaseline(job, model, keys);
  return h(
    ".cards",
    metricRows.length > 0 && renderMetricsCard(model, metricRows, note),
    scoreCard,
    quality.confusion && renderConfusionCard(quality.confusion),
    quality.classes?.length > 0 && renderClassesCard(quality),
    quality.horizons?.length > 1 && renderHorizonCard(quality.horizons),
    quality.score_bins?.length > 0 && renderScoresCard(quality.score_bins),
  );
}
