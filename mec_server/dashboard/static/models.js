// The models page: every version that was deployed or considered, and the boards that serve it.
import { h } from "./dom.js";
import { capitalise, formatInteger, formatTimestamp } from "./format.js";
import {
  paginateRows,
  renderBadge,
  renderCard,
  renderDeviceLinks,
  renderHeading,
  renderInlineCode,
  renderLink,
  renderTable,
} from "./widgets.js";

/** Describes a `ServingStatus`, which is null or missing if the device has not reported one. */
export function formatServedModel(serving) {
  if (serving?.version)
    return `${serving.version.model_id} round ${formatInteger(serving.version.round)}`;
  return serving?.detail ? "not stated" : "–";
}

/** Renders a finished job's deployment status, and the boards that took no part in the job. */
export function renderDeploymentCard({ deployment, missing_devices: missingDevices, state }) {
  const hasMissingDevices = state === "done" && missingDevices.length > 0;
  if (!deployment && !hasMissingDevices) return null;
  const renderNames = (label, names) =>
    names.length > 0 && h("p.muted", `${label}: `, renderDeviceLinks(names));
  return renderCard(
    ["Deployment", deployment && renderBadge(deployment.state)],
    null,
    deployment && [
      h("p", renderInlineCode(deployment.detail)),
      renderNames("Served by", deployment.serving),
      renderNames("Not yet served by", deployment.waiting),
    ],
    hasMissingDevices && renderNames("Took no part in training", missingDevices),
  );
}

function renderCyclesCard(cycles) {
  const [visibleCycles, pager] = paginateRows(cycles, "cycles", 10);
  const columns = [
    ["Job", (cycle) => renderLink("job", cycle.job), "title"],
    ["Result", (cycle) => renderBadge(cycle.state), "state"],
    ["Cycle", (cycle) => formatInteger(cycle.cycle), "number"],
    ["Last round", (cycle) => formatInteger(cycle.round), "number"],
    ["Score", (cycle) => cycle.score || "–", "number"],
    ["Started", (cycle) => formatTimestamp(cycle.time), "fixed"],
  ];
  const table = renderTable(columns, visibleCycles);
  return renderCard("Retraining cycles", "Newest first", table, pager);
}

export function renderModelsPage({ models: versions, cycles }) {
  const [visibleVersions, pager] = paginateRows(versions, "versions", 30);
  const renderDetail = ({ warning, detail, cluster, time }) => [
    warning && h("p.warn", capitalise(warning)),
    detail && h("p", renderInlineCode(capitalise(detail))),
    h("p.note", `Cluster ${cluster}`, time > 0 && ` · ${formatTimestamp(time)}`),
  ];
  const columns = [
    ["Model", (version) => h("span.name", version.model_id), "title"],
    ["State", (version) => renderBadge(version.state), "state"],
    ["Round", (version) => formatInteger(version.round), "number"],
    ["Score", (version) => version.score || "–", "number"],
    ["Baseline", (version) => version.baseline_score || "–", "number"],
    ["Examples", (version) => formatInteger(version.examples), "number"],
    ["Served by", ({ boards }) => (boards.length ? renderDeviceLinks(boards, 3) : "–"), "names"],
    ["Detail", renderDetail, "wide"],
  ];
  const emptyText =
    "No job has finished yet. A finished job's model is deployed if it passes a check.";
  return [
    renderHeading("Models", null, "Versions, deployments and retraining"),
    renderCard(
      "Versions",
      "Newest first",
      versions.length ? renderTable(columns, visibleVersions) : h("p.empty", emptyText),
      pager,
    ),
    cycles.length > 0 && renderCyclesCard(cycles),
  ];
}
