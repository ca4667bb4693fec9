// The page of one job: learning curves, costs, defence verdicts and settings.
import { renderChart } from "./charts.js";
import { renderDefenceSection, renderSitesCard } from "./defence.js";
import { h } from "./dom.js";
import {
  formatBytes,
  capitalise,
  formatCount,
  formatDuration,
  buildHref,
  getScoreFormatter,
  formatNumber,
  formatInteger,
  formatTimestamp,
} from "./format.js";
import { renderIdleDevicesCard } from "./devices.js";
import { renderDeploymentCard } from "./models.js";
import { describeScoreContext, renderModelWarnings, renderQualityCards } from "./quality.js";
import {
  renderCard,
  renderHeading,
  renderProgress,
  renderInlineCode,
  embeddedReport,
  renderTable,
  renderTile,
} from "./widgets.js";

const ROUND_AXIS = { integer: true, tight: true, from: 0, tick: formatInteger };

function buildCurvePoints(curve, column, format, name) {
  const formatRound = (round) =>
    curve.step > 1
      ? `Mean of the ${curve.step} rounds to ${formatInteger(round)}`
      : `Round ${round}`;
  return curve.round.map((x, index) => {
    const y = curve[column][index];
    return { x, y, tooltip: `${formatRound(x)}\n${name ? `${name}: ` : ""}${format(y)}` };
  });
}

function buildModelSeries(curve, column, format) {
  const line = (name, column, colour, line) => ({
    name,
    colour,
    line,
    points: buildCurvePoints(curve, column, format, name),
  });
  return [
    line("meta-model", column, "blue", "solid"),
    line("personalised", `personal_${column}`, "teal", "dashed"),
  ];
}

function describeMissingScores(job) {
  if (job.state === "done") return "This job's devices did not share this score.";
  return "No scores yet. Devices evaluate every few rounds, or in some jobs only at the end.";
}

function buildBaselineSeries(job, curve) {
  const y = job.tracks.find(({ name }) => name === curve.track)?.quality.baseline?.[job.metric];
  const points = [0, curve.round.at(-1)].map((x) => ({ x, y }));
  return { name: "baseline", colour: "ink", line: "dashed", points };
}

export function renderScoreChart(job, curve, height) {
  return renderChart({
    label: `${capitalise(job.score)} by round`,
    series: [
      ...buildModelSeries(curve, "accuracy", getScoreFormatter(job)),
      buildBaselineSeries(job, curve),
    ],
    x: { ...ROUND_AXIS, to: curve.round.at(-1) },
    y: job.score === "accuracy" ? { max: 1, tick: (value) => `${formatNumber(100 * value)}%` } : {},
    height,
    empty: describeMissingScores(job),
  });
}

function renderCurveCards(job, curve) {
  const x = { ...ROUND_AXIS, to: curve.round.at(-1) };
  const renderCostCard = (title, column, format, colour) => {
    const series = [
      { colour, line: "solid", area: true, points: buildCurvePoints(curve, column, format) },
    ];
    const y = { from: 0, tick: format, integer: column !== "seconds" };
    return renderCard(title, null, renderChart({ label: title, series, x, y, height: 150 }));
  };
  const trainingPoints = buildCurvePoints(curve, "train_loss", formatNumber, "training");
  const series = [
    ...buildModelSeries(curve, "loss", formatNumber),
    { name: "training", colour: "grey", line: "solid", points: trainingPoints },
  ];
  const loss = renderChart({
    label: "Loss by round",
    series,
    x,
    y: { from: 0 },
    height: 150,
    empty: describeMissingScores(job),
  });
  return h(
    ".cards.four",
    renderCard("Loss", null, loss),
    renderCostCard("Round time", "seconds", formatDuration, "blue"),
    renderCostCard("Traffic each round", "bytes", formatBytes, "blue"),
    renderCostCard("Rejected updates", "rejected", formatNumber, "red"),
  );
}

function renderScoreCard(job, curve) {
  const chart = renderScoreChart(job, curve, 220);
  return renderCard(capitalise(job.score), "On held-out data, by round", chart);
}

function renderJobTiles(job, model) {
  const format = getScoreFormatter(job);
  const progress = [formatInteger(model.round), h("small", ` of ${formatInteger(job.rounds)}`)];
  const budget = [
    formatNumber(model.epsilon),
    h("small", ` of ${formatNumber(job.epsilon_budget)}`),
  ];
  const absent = model.absent ? `, ${formatInteger(model.absent)} absent` : "";
  return h(
    ".tiles",
    renderTile("Round", progress, renderProgress(model.round, job.rounds, "Progress")),
    renderTile(
      capitalise(job.score),
      format(model.accuracy),
      describeScoreContext(job, model) || "of the meta-model",
    ),
    renderTile(
      "Rejected last round",
      formatInteger(model.rejected),
      `of ${formatCount(model.devices, "update")}${absent}`,
    ),
    renderTile(
      "Last round",
      formatDuration(model.seconds),
      `${formatBytes(model.bytes)} sent and received`,
    ),
    job.epsilon_budget != null &&
      renderTile(
        "Privacy spent, ε",
        budget,
        renderProgress(model.epsilon ?? 0, job.epsilon_budget, "Budget"),
      ),
  );
}

/** In a report only: each device's verdict counts, and its usual reason in the retained rounds. */
function renderTotalsCard({ map, frequent_reasons: frequentReasons }) {
  const reasonByDevice = new Map(frequentReasons);
  const rows = map.devices.map(({ name, totals }) => ({
    name,
    reason: reasonByDevice.get(name),
    ...totals,
  }));
  const counts = ["accepted", "reduced", "rejected", "absent"].map((verdict) => [
    capitalise(verdict),
    (row) => formatInteger(row[verdict]),
    "number",
  ]);
  const columns = [
    ["Device", (row) => row.name, "title"],
    ...counts,
    ["Most frequent reason", (row) => row.reason, "wide"],
  ];
  return renderCard("Devices", capitalise(map.totals_scope), renderTable(columns, rows));
}

function renderSettingsCard(keys, model) {
  const settings = Object.entries({ ...keys, model_digest: model?.model_digest }).filter(
    ([, value]) => String(value ?? ""),
  );
  const pairs = settings.map(([key, value]) => h("div", h("dt", key), h("dd", String(value))));
  return renderCard("Settings", null, h("dl.settings", pairs));
}

export function renderJobPage(view) {
  const { job, keys, curve } = view;
  const model = job.tracks.find((model) => model.name === view.track);
  const tabs = job.tracks.filter(
    ({ name }) => !embeddedReport || Object.hasOwn(embeddedReport.views, name),
  );
  const renderTab = ({ name }) =>
    h(
      "a.button",
      { href: buildHref({ job: name }), "aria-current": name === view.track && "page" },
      name,
    );
  const details = [
    keys.task,
    keys.backbone ? `${keys.model} on a backbone` : keys.model,
    `cluster ${job.cluster}`,
    `defence ${keys.defence}`,
    `protection ${keys.protection}`,
    ...(job.epsilon_budget == null ? [] : [`privacy ${keys.privacy}`]),
  ];
  return [
    renderHeading(job.name, job.state, details.join(" · ")),
    job.detail && h("p.notice", renderInlineCode(capitalise(job.detail))),
    renderModelWarnings(model),
    view.rollbacks
      .slice(-3)
      .map(({ time, actor, detail }) =>
        h("p.muted", `Rolled back ${detail} by ${actor} at ${formatTimestamp(time)}.`),
      ),
    renderIdleDevicesCard(view.idle_devices),
    tabs.length > 1 && h("nav.tabs", tabs.map(renderTab)),
    model?.round
      ? [
          renderJobTiles(job, model),
          renderQualityCards(view, model, renderScoreCard(job, { ...curve, track: model.name })),
          renderCurveCards(job, curve),
        ]
      : h(
          "p.empty.card",
          job.rounds
            ? "No round has run yet. Curves appear here as soon as one does."
            : "This job only collects statistics of the data.",
        ),
    renderDeploymentCard(job),
    model && renderSitesCard(model.sites),
    renderDefenceSection(view),
    view.frequent_reasons && renderTotalsCard(view),
    renderSettingsCard(keys, model),
  ];
}
