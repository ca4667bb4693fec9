// The device table, and the page of one device.
import { renderAuditTable } from "./audit.js";
import { renderReasonList, renderVerdictMap } from "./verdicts.js";
import { h } from "./dom.js";
import {
  capitalise,
  formatCount,
  formatCelsius,
  formatDuration,
  buildHrefWith,
  formatMemory,
  formatRelativeTime,
  getRoute,
  formatNumber,
  formatTimestamp,
  formatInteger,
} from "./format.js";
import { formatServedModel } from "./models.js";
import {
  renderBadge,
  renderCard,
  renderHeading,
  renderLink,
  paginateRows,
  renderInlineCode,
  renderTable,
  renderTile,
} from "./widgets.js";

/** Conditions, from the most urgent to the least. */
export const CONDITIONS = [
  "unusable",
  "rejected",
  "reduced",
  "late",
  "offline",
  "expired",
  "absent",
  "declining",
  "resting",
  "hot",
  "quarantined",
  "well",
  "revoked",
];

export const needsAttention = (device) => !["well", "revoked"].includes(device.condition);

/** Sorts by condition, then by descending rejection count, then by name. */
export function sortByUrgency(devices, countRejections) {
  const collator = new Intl.Collator("en", { numeric: true });
  const getUrgency = (device) => CONDITIONS.indexOf(device.condition);
  return [...devices].sort(
    (a, b) =>
      getUrgency(a) - getUrgency(b) ||
      countRejections(b) - countRejections(a) ||
      collator.compare(a.name, b.name),
  );
}

/** Returns a short description of why the device needs attention. */
export function describeCondition({ condition, problem, left_at: leftAt }) {
  const isDisconnected = condition === "offline" && leftAt;
  return capitalise(isDisconnected ? `disconnected ${formatRelativeTime(leftAt)}` : problem);
}

/** Lists the devices that send an active job no updates, each with its own reason. */
export function renderIdleDevicesCard(devices) {
  const [visibleRows, pager] = paginateRows(sortByUrgency(devices, () => 0), "idle", 10);
  const columns = [
    ["Device", (device) => renderLink("device", device.name), "title"],
    ["State", (device) => renderBadge(device.condition), "state"],
    ["Reason", (device) => renderInlineCode(describeCondition(device)), "wide widest"],
  ];
  const count = formatCount(devices.length, "device");
  return (
    devices.length > 0 &&
    renderCard("Not taking part", count, renderTable(columns, visibleRows), pager)
  );
}

function renderLastUpdate(device) {
  const { verdict, reason, condition } = device;
  if (["unusable", "declining", "late"].includes(condition))
    return renderInlineCode(describeCondition(device));
  const reasonText = reason && h("span.muted", verdict ? `: ${reason}` : reason);
  return verdict || reason
    ? [verdict && h(verdict === "accepted" ? "span" : "strong", verdict), reasonText]
    : "–";
}

const formatTimeLeft = (end) =>
  end > Date.now() / 1000 ? `${formatRelativeTime(end).slice(3)} left` : "expired";

function buildDeviceColumns(devices, { clusters, servers, jobs }) {
  const hasColumn = (key) => devices.some((device) => device[key] != null);
  const budgets = new Map(
    jobs.flatMap((job) => job.tracks.map((model) => [model.name, job.epsilon_budget])),
  );
  const formatEpsilon = ({ epsilon, job }) =>
    epsilon == null ? "–" : `${formatNumber(epsilon)} of ${formatNumber(budgets.get(job))}`;
  return [
    ["Device", (device) => renderLink("device", device.name), "title"],
    // Show "online" rather than "working" or "idle", which change in every round.
    [
      "State",
      (device) => renderBadge(device.condition === "well" ? "online" : device.condition),
      "state",
    ],
    clusters.length > 1 && ["Cluster", (device) => h("span.unbroken", device.cluster)],
    servers.length > 1 && ["Server", (device) => device.server ?? "–", "fixed"],
    devices.some((device) => device.serving?.deployment_id) && [
      "Serves",
      (device) => h("span.unbroken", formatServedModel(device.serving)),
    ],
    devices.some((device) => device.skipped_count) && [
      "Skipped records",
      (device) => formatInteger(device.skipped_count),
      "number",
    ],
    hasColumn("celsius") && ["Temperature", (device) => formatCelsius(device.celsius), "number"],
    ["Memory", (device) => formatMemory(device.memory_bytes), "number"],
    ["Round time", (device) => formatDuration(device.round_seconds), "number"],
    hasColumn("epsilon") && ["Privacy, ε", formatEpsilon, "number"],
    [
      "Certificate",
      (device) => (device.state === "revoked" ? "–" : formatTimeLeft(device.certificate_expires)),
      "number",
    ],
    ["Last request", renderLastUpdate, "wide"],
  ];
}

export function renderDevicesCard(view, devices) {
  const { find = "" } = getRoute();
  const getSearchText = (d) =>
    [d.name, d.cluster, d.server, d.condition, d.online ? "online" : "", d.reason, d.problem]
      .join("\n")
      .toLowerCase();
  const matches = devices.filter((device) => getSearchText(device).includes(find.toLowerCase()));
  const [visibleRows, pager] = paginateRows(matches, "devices", 30);
  const search = h("input", {
    type: "search",
    value: find,
    placeholder: "Name, cluster or state",
    "aria-label": "Find devices",
    oninput: ({ target }) => location.replace(buildHrefWith({ find: target.value, devices: null })),
  });
  const rows = visibleRows.length
    ? renderTable(buildDeviceColumns(devices, view), visibleRows)
    : h("p.empty", "No device matches that.");
  return renderCard("Devices", search, rows, pager);
}

function renderDeviceTiles(device) {
  const load = device.online && `CPU at ${formatInteger(device.cpu_percent)}%`;
  const battery =
    device.battery_percent != null && `, battery at ${formatInteger(device.battery_percent)}%`;
  return h(
    ".tiles",
    renderTile("Temperature", formatCelsius(device.celsius), [load, battery]),
    renderTile(
      "Memory",
      formatMemory(device.memory_bytes),
      device.online && `${formatMemory(device.free_memory_bytes)} free`,
    ),
    renderTile(
      "Round time",
      formatDuration(device.round_seconds),
      device.online && `${device.state} now`,
    ),
    device.epsilon != null &&
      renderTile("Privacy spent, ε", formatNumber(device.epsilon), "reported by the device"),
    renderTile(
      "Certificate expires",
      formatRelativeTime(device.certificate_expires),
      formatTimestamp(device.certificate_expires),
    ),
  );
}

export function renderDevicePage({ device, findings, measurements, map, track: modelId, audit }) {
  const connectionDetails = device.online
    ? [`on ${device.server}`, `agent ${device.version}`]
    : [device.left_at && `disconnected ${formatRelativeTime(device.left_at)}`];
  const renderFinding = ({ text, detail }) =>
    h("li", h("strong", renderInlineCode(text)), detail && h("p", renderInlineCode(detail)));
  const renderResult = ({ value, limit }) =>
    limit == null ? "–" : value > limit ? h("strong.bad", "over") : "within";
  const signalColumns = [
    ["Signal", (signal) => capitalise(signal.name), "title"],
    ["Value", (signal) => formatNumber(signal.value), "number"],
    ["Limit", (signal) => formatNumber(signal.limit), "number"],
    ["Result", renderResult, "number"],
  ];
  return [
    renderHeading(
      device.name,
      device.condition === "well" ? "online" : device.condition,
      [`cluster ${device.cluster}`, ...connectionDetails].filter(Boolean).join(" · "),
    ),
    h(
      ".cards",
      renderCard("Diagnosis", null, h("ul.findings", findings.map(renderFinding))),
      measurements.length > 0 &&
        renderCard(
          "Defence signals of the last update",
          null,
          renderTable(signalColumns, measurements, "compact"),
        ),
    ),
    renderDeviceTiles(device),
    map.rounds.length > 0 &&
      renderCard(
        "Verdicts",
        ["In ", renderLink("job", modelId)],
        renderVerdictMap(map, map.devices, modelId),
        map.reasons.length > 0 && renderReasonList(map),
      ),
    renderCard("Audit log", null, renderAuditTable([...audit].reverse())),
  ];
}
