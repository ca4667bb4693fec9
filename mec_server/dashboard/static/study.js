// The page of one study: its trials and their Pareto front.
import { renderChart } from "./charts.js";
import { h } from "./dom.js";
import {
  capitalise,
  formatCount,
  formatMetricName,
  formatNumber,
  formatPercent,
  formatInteger,
  formatScore,
} from "./format.js";
import { renderModelWarnings } from "./quality.js";
import {
  renderBadge,
  renderCard,
  renderHeading,
  renderProgress,
  paginateRows,
  renderInlineCode,
  renderTable,
  renderTile,
} from "./widgets.js";

const MAX_LABELLED_TRIALS = 12;

const quoteArgument = (text) =>
  /^[\w.-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`;
const formatObjective = (value) =>
  Math.abs(value) >= 1000 ? formatInteger(value) : formatNumber(value);
function formatValue(study, name, value) {
  if (study.percent_metrics.includes(name)) return formatPercent(value);
  const { direction } = study.objectives.find((objective) => objective.name === name);
  return direction === "max" ? formatScore(value) : formatObjective(value);
}
const formatCompact = (value) =>
  value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 });

/** Returns an objective's axis, logarithmic over a wide range. `at` gives a trial's coordinate. */
function buildObjectiveAxis(study, { name, direction }, trials) {
  const values = trials.map((trial) => trial.values[name]).filter((value) => value != null);
  const title = `${formatMetricName(name)} (${direction === "max" ? "higher" : "lower"} is better)`;
  if (study.percent_metrics.includes(name)) {
    const tick = (value) => `${formatNumber(100 * value)}%`;
    return { title, tick, max: 1, at: (trial) => trial.values[name] };
  }
  if (Math.min(...values) > 0 && Math.max(...values) > 50 * Math.min(...values)) {
    const tick = (power) => formatCompact(10 ** power);
    return { title, tick, integer: true, at: (trial) => Math.log10(trial.values[name]) };
  }
  return { title, tick: formatCompact, at: (trial) => trial.values[name] };
}

/** Plots the first objective against `secondObjective`, or else against the trial number. */
export function renderParetoChart(study, secondObjective, height) {
  const { objectives, chosen, outliers } = study;
  const trials = study.trials.filter((trial) => !outliers.includes(trial.number));
  const hasLabels = trials.filter((trial) => trial.pareto).length <= MAX_LABELLED_TRIALS;
  const y = buildObjectiveAxis(study, objectives[0], trials);
  const x = secondObjective
    ? buildObjectiveAxis(study, secondObjective, trials)
    : { title: "Trial", integer: true, at: (trial) => trial.number };
  const formatScores = ({ values }) =>
    objectives.map(({ name }) => `${formatMetricName(name)} ${formatValue(study, name, values[name])}`);
  const getPoints = (predicate) =>
    trials.filter(predicate).map((trial) => ({
      x: x.at(trial),
      y: y.at(trial),
      trialNumber: trial.number,
      tooltip: [`Trial ${trial.number}: ${trial.model}`, ...formatScores(trial)].join("\n"),
    }));
  const front = getPoints((trial) => trial.pareto).sort((a, b) => a.x - b.x);
  const labelledFront = front.map((point) => ({ ...point, label: hasLabels && point.trialNumber }));
  const series = [
    {
      name: "other trials",
      colour: "grey",
      mark: "ring",
      points: getPoints((trial) => !trial.pareto),
    },
    // With more than two objectives, the projected front is not a curve.
    { colour: "blue", line: "dashed", points: objectives.length === 2 ? front : [] },
    { name: "Pareto front", colour: "blue", mark: "dot", points: labelledFront },
    {
      name: "chosen",
      colour: "ink",
      mark: "diamond",
      points: getPoints((trial) => trial.number === chosen),
    },
  ];
  const outlierCount = outliers.length;
  const chart = renderChart({
    label: "Trials",
    series,
    x,
    y,
    height,
    empty: "No trial has been scored yet.",
  });
  return [
    chart,
    outlierCount > 0 && h("p.note", `Not shown: ${formatCount(outlierCount, "far worse trial")}.`),
  ];
}

function renderParetoCard(study, secondObjective) {
  const suffix = secondObjective ? ` against ${formatMetricName(secondObjective.name)}` : "";
  return renderCard(
    formatMetricName(study.objectives[0].name) + suffix,
    null,
    renderParetoChart(study, secondObjective, 280),
  );
}

function renderTrialsCard(study) {
  const { trials, objectives, chosen } = study;
  const getRank = (trial) => (trial.number === chosen ? 2 : Number(trial.pareto));
  const [{ name, direction }] = objectives;
  const getSignedScore = ({ values }) =>
    values[name] == null ? -Infinity : direction === "max" ? values[name] : -values[name];
  const ranked = [...trials].sort(
    (a, b) => getRank(b) - getRank(a) || getSignedScore(b) - getSignedScore(a),
  );
  const [visibleRows, pager] = paginateRows(ranked, "trials", 30);
  const formatSettings = ({ params }) =>
    Object.entries(params).map(
      ([key, value]) =>
        `${key}\u00a0${typeof value === "number" ? formatObjective(value) : (value ?? "none")}`,
    );
  const columns = [
    [
      "Trial",
      (trial) => [
        `${trial.number} `,
        h("span.muted", ["", "on the front", "chosen"][getRank(trial)]),
      ],
      "title fixed",
    ],
    ["State", (trial) => renderBadge(trial.state), "state"],
    ["Model", (trial) => h("span.unbroken", trial.model)],
    ["Rounds", (trial) => formatInteger(trial.rounds), "number"],
    ...objectives.map(({ name }) => [
      formatMetricName(name),
      (trial) => formatValue(study, name, trial.values[name]),
      "number",
    ]),
    [
      "Settings",
      (trial) => [
        trial.reason && h("p", capitalise(trial.reason)),
        trial.number === study.default_trial && h("p", "The default job"),
        h("p.note", formatSettings(trial).join(" · ")),
      ],
      "wide wider",
    ],
  ];
  return renderCard("Trials", null, renderTable(columns, visibleRows), pager);
}

function renderTestTile(study, metric) {
  const { baseline, examples, is_noisy: isNoisy } = study.quality;
  const details = [
    formatMetricName(metric),
    baseline?.[metric] != null && `baseline ${formatValue(study, metric, baseline[metric])}`,
    examples && `${isNoisy ? "about " : ""}${formatCount(examples, "example")}`,
  ];
  const value = formatValue(study, metric, study.test[metric]);
  return renderTile("On the test split", value, details.filter(Boolean).join("; "));
}

export function renderStudyPage(study) {
  const [first, ...others] = study.objectives;
  const chosen = study.trials.find((trial) => trial.number === study.chosen);
  const budget = [
    formatInteger(study.rounds_spent),
    h("small", ` of ${formatInteger(study.budget_rounds)}`),
  ];
  const pickAdvice = `\`mecfl pick ${quoteArgument(study.name)} model.onnx\` writes its model, and \`--trial\` selects another.`;
  const excludedFamilies = Object.entries(study.left_out);
  const front = study.trials.filter((trial) => trial.pareto).length;
  return [
    renderHeading(study.name, study.state, `study · cluster ${study.cluster}`),
    study.detail && h("p.notice", renderInlineCode(capitalise(study.detail))),
    renderModelWarnings(study),
    h(
      ".tiles",
      renderTile(
        "Rounds spent",
        budget,
        renderProgress(study.rounds_spent, study.budget_rounds, "Budget"),
      ),
      renderTile(
        "Trials",
        formatInteger(study.trials.length),
        `${formatCount(front, "trial")} on the front`,
      ),
      renderTile("Chosen", chosen ? `Trial ${chosen.number}` : "–", chosen?.model ?? "not yet"),
      renderTile(
        formatMetricName(first.name),
        formatValue(study, first.name, chosen?.values[first.name]),
        "of the chosen trial, in validation",
      ),
      study.test?.[first.name] != null && renderTestTile(study, first.name),
    ),
    h(
      ".cards",
      (others.length ? others : [null]).map((secondObjective) =>
        renderParetoCard(study, secondObjective),
      ),
    ),
    chosen && h("p", renderInlineCode(`${study.choice_reason} ${pickAdvice}`)),
    study.trials.length > 0 && renderTrialsCard(study),
    excludedFamilies.length > 0 &&
      renderCard(
        "Excluded families",
        null,
        renderTable(
          [
            ["Family", ([family]) => family, "title"],
            ["Reason", ([, reason]) => reason, "wide"],
          ],
          excludedFamilies,
        ),
      ),
  ];
}
