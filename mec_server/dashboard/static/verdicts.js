// The map of verdicts by device and round, and the list of their reasons.
import { h, createPlot, svg } from "./dom.js";
import {
  buildHref,
  buildHrefWith,
  capitalise,
  formatCount,
  formatInteger,
  getRoute,
} from "./format.js";
import {
  embeddedReport,
  paginateRows,
  renderBadge,
  renderDeviceLinks,
  renderInlineCode,
  renderLink,
} from "./widgets.js";

const VERDICTS = { a: "accepted", w: "reduced", r: "rejected", m: "absent", ".": "not selected" };
const MIN_CELL_WIDTH = 4; // so that a whole map fits on a phone
const MIN_STRIKE_WIDTH = 10;
const MAX_CELL_WIDTH = 26;
const ROW_HEIGHT = 20;

/** Returns the columns that fit in `width`: the latest, or those around `selectedRound`. */
function getVisibleColumns(map, selectedRound, width) {
  const count = Math.min(map.rounds.length, Math.max(1, Math.floor(width / MIN_CELL_WIDTH)));
  const offsetFromEnd =
    map.rounds.length - 1 - map.rounds.indexOf(selectedRound ?? map.rounds.at(-1));
  const first = Math.max(0, map.rounds.length - count * (1 + Math.floor(offsetFromEnd / count)));
  return { first, count, size: Math.min(MAX_CELL_WIDTH, width / count) };
}

function drawCells(marks, size) {
  const paths = { a: "", w: "", r: "", x: "", m: "", ".": "" };
  [...marks].forEach((letter, column) => {
    const [left, middle, side] = [column * size + 1, (column + 0.5) * size, size - 2];
    if (letter === "a") paths.a += `M${left} 5h${side}v10h${-side}z`;
    if (letter === "w") paths.w += `M${left} 10h${side}v5h${-side}z`;
    if (letter === "r") paths.r += `M${left} 1h${side}v18h${-side}z`;
    if (letter === "r" && size >= MIN_STRIKE_WIDTH) paths.x += `M${middle - 2.5} 7.5l5 5m0 -5l-5 5`;
    if (letter === "m") paths.m += `M${left + 1} 5.5h${side - 2}v9h${2 - side}z`;
    if (letter === ".") paths["."] += `M${middle - 1} 10h2`;
  });
  const classNames = { ...VERDICTS, x: "strike", ".": "unselected" };
  return Object.entries(paths).map(
    ([letter, d]) => d && svg("path", { class: `cell ${classNames[letter]}`, d }),
  );
}

/** Returns the positions, in columns, of the boundaries after which `rounds` were run again. */
const findRollbackColumns = (rounds, rollbacks = []) =>
  rollbacks
    .filter((round) => rounds[0] - 1 <= round && round <= rounds.at(-1))
    .map((round) => rounds.filter((each) => each <= round).length);

const drawRollbackMark = (x) => svg("path", { class: "rollback", d: `M${x} -1v${ROW_HEIGHT + 2}` });

export function renderVerdictRow(map, device, selectedRound) {
  return createPlot((width) => {
    const { first, count, size } = getVisibleColumns(map, selectedRound, width);
    const getColumnAt = (x) => first + Math.min(count - 1, Math.max(0, Math.floor(x / size)));
    const getTooltip = (x) => {
      const column = getColumnAt(x);
      const reason = map.reasons[device.why[column]]?.reason;
      const summary = `Round ${map.rounds[column]}: ${VERDICTS[device.marks[column]]}`;
      return {
        x: (column - first + 0.5) * size,
        y: ROW_HEIGHT / 2,
        text: reason ? `${summary}\n${reason}` : summary,
      };
    };
    const onclick = ({ clientX, currentTarget }) => {
      const round = map.rounds[getColumnAt(clientX - currentTarget.getBoundingClientRect().left)];
      location.replace(buildHrefWith({ round }));
    };
    const isSelectable = selectedRound && !embeddedReport;
    const box = {
      x: (map.rounds.indexOf(selectedRound) - first) * size,
      width: size,
      height: ROW_HEIGHT,
    };
    return svg(
      "svg",
      {
        width,
        height: ROW_HEIGHT,
        role: "img",
        "aria-label": summariseVerdicts(device),
        getTooltip,
        ...(isSelectable && { onclick, class: "selectable" }),
      },
      isSelectable && getRoute().round && svg("rect", { class: "selected", ...box }),
      drawCells(device.marks.slice(first, first + count), size),
      findRollbackColumns(map.rounds.slice(first, first + count), map.rollbacks).map((column) =>
        drawRollbackMark(column * size),
      ),
    );
  });
}

function renderRoundAxis(map, selectedRound) {
  return createPlot((width) => {
    const { first, count, size } = getVisibleColumns(map, selectedRound, width);
    const rounds = map.rounds.slice(first, first + count);
    const labelWidth = 8 * String(rounds.at(-1)).length;
    const step = [1, 2, 5, 10].find((step) => step * size >= labelWidth + 10) ?? 20;
    const labels = rounds.map((round, column) => {
      const x = Math.min(Math.max((column + 0.5) * size, labelWidth / 2), width - labelWidth / 2);
      return round % step === 0 && svg("text", { x, y: 12, "text-anchor": "middle" }, round);
    });
    return svg("svg", { width, height: 16, "aria-hidden": "true" }, labels);
  });
}

/** Summarises a device's `totals` over the whole job or, without them, its row of the map. */
export function summariseVerdicts({ marks, totals }) {
  const countMarks = (letter) => marks.split(letter).length - 1;
  const { accepted, reduced, rejected, absent } = totals ?? {
    accepted: countMarks("a"),
    reduced: countMarks("w"),
    rejected: countMarks("r"),
    absent: countMarks("m"),
  };
  const requestCount = accepted + reduced + rejected + absent;
  if (reduced > rejected)
    return `${formatInteger(reduced)} of ${formatInteger(requestCount)} reduced`;
  if (rejected) return `${formatInteger(rejected)} of ${formatInteger(requestCount)} rejected`;
  if (absent) return `${formatInteger(absent)} of ${formatInteger(requestCount)} absent`;
  return requestCount ? `${formatInteger(accepted)} accepted` : "not selected";
}

/** Renders a device's totals, as a link to its last rejected round if the map lacks that. */
function renderTotals(map, device, modelId) {
  const { last_rejected: round } = device;
  const text = summariseVerdicts(device);
  if (!round || map.rounds.includes(round)) return h("span.summary", text);
  const title = `Show round ${formatInteger(round)}, its last rejection`;
  return h("a.summary", { href: buildHref({ job: modelId, round }), title }, `${text} ›`);
}

/** Renders a row for each device. `selectedRound`, if given, is highlighted. */
export function renderVerdictMap(map, devices, modelId, selectedRound) {
  const renderRow = (device) =>
    h(
      device.marks.includes("r") || device.totals?.rejected ? ".row.flagged" : ".row",
      renderLink("device", device.name),
      renderVerdictRow(map, device, selectedRound),
      renderTotals(map, device, modelId),
    );
  const keys = Object.entries(VERDICTS).map(([letter, verdict]) =>
    h(
      "span",
      svg("svg", { width: 16, height: ROW_HEIGHT, "aria-hidden": "true" }, drawCells(letter, 16)),
      verdict,
    ),
  );
  const hasRollback = findRollbackColumns(map.rounds, map.rollbacks).length > 0;
  const sampleBox = { width: 8, height: ROW_HEIGHT, "aria-hidden": "true" };
  if (hasRollback) keys.push(h("span", svg("svg", sampleBox, drawRollbackMark(4)), "rollback"));
  const axisRow = h(
    ".row.axis",
    h("span.muted", "Round"),
    renderRoundAxis(map, selectedRound),
    h("span.summary", capitalise(map.totals_scope)),
  );
  return h("figure.map", axisRow, devices.map(renderRow), h("figcaption.legend", keys));
}

export function renderReasonList(map) {
  const ranked = map.reasons.map((reason, index) => ({ ...reason, index }));
  const renderItem = ({ verdict, reason, meaning, count, index }) => {
    const devices = map.devices.filter((device) => Object.values(device.why).includes(index));
    return h(
      "li",
      h(".lead", renderBadge(verdict), h("strong", capitalise(reason))),
      meaning && h("p", renderInlineCode(meaning)),
      h(
        "p.muted",
        count === 1 ? "Once" : formatCount(count, "time"),
        map.devices.length > 1 && [": ", renderDeviceLinks(devices.map((device) => device.name))],
      ),
    );
  };
  const [visibleReasons, pager] = paginateRows(
    ranked.sort((a, b) => b.count - a.count),
    "reasons",
    6,
  );
  return [h("ul.reasons", visibleReasons.map(renderItem)), pager];
}
