// The defence section of a job's page: the verdicts, and the signals of the selected round.
import { renderChart } from "./charts.js";
import { h } from "./dom.js";
import {
  capitalise,
  formatCount,
  formatInteger,
  formatNumber,
  formatPercent,
  getRoute,
} from "./format.js";
import { renderReasonList, renderVerdictMap } from "./verdicts.js";
import {
  embeddedReport,
  paginateRows,
  renderBadge,
  renderButton,
  renderCard,
  renderInlineCode,
  renderTable,
} from "./widgets.js";

const MAP_ROUND_COUNT = 60;

/** Plots accepted updates as blue dots and rejected ones as red crosses (RAFL, Fig. 7). */
function buildVerdictSeries(updates, toPoint) {
  const getPoints = (accepted, isReduced = false) =>
    updates.flatMap((update, index) => {
      if (update.accepted !== accepted || update.is_reduced !== isReduced) return [];
      const { x, y, valueText } = toPoint(update, index + 1);
      return { x, y, tooltip: [update.name, valueText, update.reason].filter(Boolean).join("\n") };
    });
  return [
    { name: "accepted", colour: "blue", mark: "dot", points: getPoints(true) },
    { name: "reduced", colour: "warn", mark: "ring", points: getPoints(true, true) },
    { name: "rejected", colour: "red", mark: "cross", points: getPoints(false) },
  ];
}

const buildReferenceLine = (name, y, count) => ({
  name,
  colour: "ink",
  line: "dashed",
  points: [
    { x: 0.4, y },
    { x: count + 0.6, y },
  ],
});

const buildDeviceAxis = (title, count) => ({
  title,
  hideTicks: true,
  tight: true,
  from: 0.4,
  to: count + 0.6,
});

const renderEvidenceCard = (title, caption, options) =>
  renderCard(
    title,
    null,
    renderChart({ label: title, height: 200, ...options }),
    caption && h("p.note", caption),
  );

/** Plots the signal `key` against `x_key` or, without one, in ascending order with its limit. */
function renderSignalCard({ key, label, description, limit, x_key: xKey, x_label }, allUpdates) {
  const updates = allUpdates
    .filter(({ signals }) => key in signals)
    .sort((a, b) => a.signals[key] - b.signals[key]);
  const series = buildVerdictSeries(updates, ({ signals }, index) => ({
    x: xKey ? signals[xKey] : index,
    y: signals[key],
    valueText: [xKey, key].flatMap((each) => (each ? formatNumber(signals[each]) : [])).join(", "),
  }));
  return renderEvidenceCard(capitalise(label), description, {
    series: [...series, buildReferenceLine("limit", xKey ? null : limit, updates.length)],
    x: xKey ? { title: x_label } : buildDeviceAxis("Devices, by value", updates.length),
    y: { from: limit == null ? null : 0 },
  });
}

function renderWeightsCard(updates) {
  const [accepted, reduced, rejected] = buildVerdictSeries(
    [...updates].sort((a, b) => a.share - b.share),
    ({ share: y }, x) => ({ x, y, valueText: `${formatNumber(100 * y)}% of the step` }),
  );
  const weightedCount = accepted.points.length + reduced.points.length;
  return renderEvidenceCard("Weights", "Each update's share of the aggregate.", {
    series: [
      { ...accepted, mark: null, bars: true },
      { ...reduced, mark: null, bars: true },
      rejected,
      buildReferenceLine("uniform weight", 1 / weightedCount, updates.length),
    ],
    x: buildDeviceAxis("Devices, by weight", updates.length),
    y: { from: 0, max: 1, tick: (share) => `${formatNumber(100 * share)}%` },
    empty: "No update arrived in this round.",
  });
}

/** Lists the result of screening each smaller site of a cluster that spans several servers. */
export function renderSitesCard(sites) {
  const renderReason = ({ reason, meaning }) => [
    reason && h("p", capitalise(reason)),
    meaning && h("p.note", renderInlineCode(meaning)),
  ];
  const columns = [
    ["Server", (site) => site.name, "title fixed"],
    ["Verdict", (site) => renderBadge(site.verdict), "state"],
    ["Weight", (site) => formatPercent(site.share), "number"],
    ["Examples", (site) => formatInteger(site.examples), "number"],
    sites.some((site) => site.reason) && ["Reason", renderReason, "wide wider"],
  ];
  return (
    sites.length > 0 &&
    renderCard("Smaller sites", "At each one's latest merge", renderTable(columns, sites))
  );
}

function renderRoundButtons(round, [first, last]) {
  const hasSeveralMaps = last - first >= MAP_ROUND_COUNT;
  return h(
    "nav.pager",
    { "aria-label": "Rounds" },
    hasSeveralMaps &&
      renderButton(
        `−${MAP_ROUND_COUNT}`,
        round > first && { round: Math.max(first, round - MAP_ROUND_COUNT) },
      ),
    renderButton("−1", round > first && { round: round - 1 }),
    renderButton("+1", round < last && { round: round + 1 }),
    hasSeveralMaps &&
      renderButton(
        `+${MAP_ROUND_COUNT}`,
        round < last && { round: Math.min(last, round + MAP_ROUND_COUNT) },
      ),
    renderButton("Latest", getRoute().round && { round: null }),
  );
}

/** A report has the evidence of one round in each map: `mapRounds`, newest first. */
function renderReportButtons(round, mapRounds) {
  const index = mapRounds.indexOf(round);
  const [later, earlier] = [mapRounds[index - 1], mapRounds[index + 1]];
  return (
    mapRounds.length > 1 &&
    h(
      "nav.pager",
      { "aria-label": "Rounds" },
      renderButton("Earlier", earlier && { round: earlier }),
      renderButton("Later", later && { round: later }),
    )
  );
}

export function renderDefenceSection({ map, evidence, span, keys, track: modelId, mapRounds }) {
  if (!evidence) return [];
  const [devices, pager] = paginateRows(map.devices, "map", 30);
  const rejected = evidence.updates.filter((update) => !update.accepted).length;
  const outcome = `${formatInteger(rejected)} of ${formatCount(evidence.updates.length, "update")} rejected`;
  const [from, to] = [map.rounds[0], map.rounds.at(-1)].map(formatInteger);
  const range = from === to ? `round ${to}` : `rounds ${from} to ${to}`;
  const hint = embeddedReport ? range : `${range}; select one to see its evidence`;
  return [
    renderCard(
      "Verdicts",
      capitalise(hint),
      renderVerdictMap(map, devices, modelId, evidence.round),
      pager,
    ),
    h(
      ".heading",
      h("h2", `Evidence in round ${formatInteger(evidence.round)}`),
      h("p.muted", [outcome, evidence.note].filter(Boolean).join("; ")),
      embeddedReport
        ? renderReportButtons(evidence.round, mapRounds)
        : renderRoundButtons(evidence.round, span),
    ),
    h(
      ".cards.three",
      evidence.charts.map((chart) => renderSignalCard(chart, evidence.updates)),
      renderWeightsCard(evidence.updates),
    ),
    evidence.charts.length === 0 &&
      h("p.note", `The defence ${keys.defence} measured no signals in this round.`),
    map.reasons.length > 0 && renderCard("Reasons", capitalise(range), renderReasonList(map)),
  ];
}
