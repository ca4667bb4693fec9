// The overview page: training progress, devices that need attention, jobs, studies and servers.
import { renderVerdictRow, summariseVerdicts } from "./verdicts.js";
import {
  CONDITIONS,
  describeCondition,
  sortByUrgency,
  renderDevicesCard,
  needsAttention,
} from "./devices.js";
import { h } from "./dom.js";
import {
  capitalise,
  formatCount,
  formatCelsius,
  buildHref,
  getScoreFormatter,
  formatInteger,
} from "./format.js";
import { renderScoreChart } from "./job.js";
import { describeEvaluation, describeScoreContext, renderModelWarnings } from "./quality.js";
import { renderParetoChart } from "./study.js";
import { renderClusterAndServerCards, renderJobsCard, renderStudiesCard } from "./tables.js";
import {
  renderBadge,
  renderCard,
  renderIcon,
  renderLink,
  getStateStyle,
  renderProgress,
  renderInlineCode,
  renderTile,
} from "./widgets.js";

const MAX_ATTENTION_ITEMS = 4;
const MAX_GRID_DEVICES = 120; // a larger fleet is shown as counts by condition

function renderSetupSteps(hasDevices) {
  const renderStep = (title, ...commands) =>
    h(
      "li",
      h("strong", title),
      commands.map((line) => h("pre", line)),
    );
  const submit = renderStep(
    "On this server, start a job",
    `echo 'name = "first"' > first.toml`,
    "mecfl submit first.toml",
  );
  return renderCard(
    hasDevices ? "No jobs yet" : "No devices yet",
    null,
    h(
      "ol.steps",
      renderStep("On this server, create a token", "mecfl token --uses 10"),
      renderStep(
        "On each board, join with it",
        "edge-agent join TOKEN --data FILE --label COLUMN",
        "edge-agent run",
      ),
      submit,
    ),
    h(
      "p.note",
      renderInlineCode("Boards appear here as they join. Without boards, try `mecfl demo --stay`."),
    ),
  );
}

function renderOverviewTiles(view, devices) {
  const { servers } = view;
  const jobs = [...view.jobs, ...view.studies];
  const count = (rows, predicate) => rows.filter(predicate).length;
  const renderFraction = (part, all) => [
    formatInteger(part),
    h("small", ` of ${formatInteger(all)}`),
  ];
  const online = count(devices, (device) => device.online);
  const states = ["waiting", "queued", "failed", "stopped", "done"].map((state) => [
    count(jobs, (job) => job.state === state),
    state,
  ]);
  const stateCounts = states.filter(([number]) => number).map((pair) => pair.join(" "));
  const [hottest] = devices
    .filter((device) => device.celsius != null)
    .sort((a, b) => b.celsius - a.celsius);
  const activeServers = servers.filter((server) => server.state !== "revoked");
  const unreachableCount = count(activeServers, (server) => !server.online);
  return h(
    ".tiles",
    renderTile(
      "Devices online",
      renderFraction(online, devices.length),
      online < devices.length ? `${formatInteger(devices.length - online)} offline` : "all online",
    ),
    renderTile(
      view.studies.length ? "Running" : "Jobs running",
      formatInteger(count(jobs, (job) => job.state === "running")),
      stateCounts.join(", ") || "none waiting",
    ),
    renderTile(
      "Rejected",
      formatInteger(count(devices, (device) => device.condition === "rejected")),
      "last update rejected",
    ),
    hottest &&
      renderTile(
        "Hottest board",
        formatCelsius(hottest.celsius),
        renderLink("device", hottest.name),
      ),
    renderTile(
      "Servers online",
      renderFraction(activeServers.length - unreachableCount, activeServers.length),
      unreachableCount ? `${unreachableCount} unreachable` : "all online",
    ),
  );
}

function renderCurveCard(curve, jobs, height) {
  const job = jobs.find((job) => job.name === curve.track.split("/")[0]);
  const model = job.tracks.find((model) => model.name === curve.track) ?? job;
  const format = getScoreFormatter(job);
  const metrics = h(
    ".metrics",
    model.accuracy != null && h("span", h("b", format(model.accuracy)), ` ${job.score}`),
    model.personal_accuracy != null &&
      h("span", h("b", format(model.personal_accuracy)), " personalised"),
    h("span", describeScoreContext(job, model)),
    h(
      "span.progress",
      `round ${formatInteger(model.round)} of ${formatInteger(job.rounds)}`,
      renderProgress(model.round, job.rounds, "Progress"),
    ),
  );
  return renderCard(
    [renderLink("job", curve.track), renderBadge(job.state)],
    renderLink("job", curve.track, "Curves and defence ›"),
    job.detail && h("p.notice", renderInlineCode(capitalise(job.detail))),
    renderModelWarnings(model),
    metrics,
    renderScoreChart(job, curve, height),
    describeEvaluation(model) && h("p.note", `${describeEvaluation(model)}.`),
  );
}

function renderStudyCard(study, height) {
  const budgetText = `${formatInteger(study.rounds_spent)} of ${formatCount(study.budget_rounds, "round")}`;
  return renderCard(
    [renderLink("study", study.name), renderBadge(study.state)],
    renderLink(
      "study",
      study.name,
      `${formatCount(study.trials.length, "trial")}, ${budgetText} ›`,
    ),
    study.detail && h("p.notice", renderInlineCode(capitalise(study.detail))),
    renderModelWarnings(study),
    renderParetoChart(study, study.objectives[1], height + 40),
  );
}

function renderDeviceGrid(devices) {
  const renderCell = (device) => {
    const { tone, shape } = getStateStyle(device.condition);
    const label = `${device.name}: ${device.condition}`;
    return h(
      `a.${tone}`,
      { href: buildHref({ device: device.name }), title: label, "aria-label": label },
      renderIcon(shape),
    );
  };
  if (devices.length <= MAX_GRID_DEVICES) return h(".fleet", devices.map(renderCell));
  const renderCount = (condition) => {
    const count = devices.filter((device) => device.condition === condition).length;
    return count > 0 && h("span", renderBadge(condition), ` ${formatInteger(count)}`);
  };
  return h(".counts", CONDITIONS.map(renderCount));
}

/** Maps the name of each rejected or absent device to its verdict map and its row in it. */
function indexVerdictsByDevice(maps) {
  return new Map(maps.flatMap((map) => map.devices.map((row) => [row.name, { map, row }])));
}

function renderAttentionCard(devices, verdictsByDevice) {
  const unhealthyDevices = devices.filter(needsAttention);
  const renderVerdicts = ({ map, row }) =>
    h(".verdicts", renderVerdictRow(map, row), h("span.muted", summariseVerdicts(row)));
  const renderItem = (device) =>
    h(
      "li",
      h(".lead", renderLink("device", device.name), renderBadge(device.condition)),
      h("p", renderInlineCode(describeCondition(device))),
      verdictsByDevice.has(device.name) && renderVerdicts(verdictsByDevice.get(device.name)),
    );
  return renderCard(
    "Needs attention",
    unhealthyDevices.length > 0 && formatCount(unhealthyDevices.length, "device"),
    renderDeviceGrid(devices),
    unhealthyDevices.length
      ? h("ul.attention", unhealthyDevices.slice(0, MAX_ATTENTION_ITEMS).map(renderItem))
      : h("p.empty", "All devices are healthy."),
    unhealthyDevices.length > MAX_ATTENTION_ITEMS &&
      h(
        "p.note",
        `And ${formatInteger(unhealthyDevices.length - MAX_ATTENTION_ITEMS)} more, at the top of the device table.`,
      ),
  );
}

export function renderOverviewPage(view) {
  const { jobs, curves, studies, searches: studyDetails } = view;
  const verdictsByDevice = indexVerdictsByDevice(view.maps);
  const countRejections = ({ name }) =>
    verdictsByDevice.get(name)?.row.marks.split("r").length ?? 0;
  const devices = sortByUrgency(view.devices, countRejections);
  const members = devices.filter((device) => device.state !== "revoked");
  const [first, ...rest] = [
    ...studyDetails.map((study) => (height) => renderStudyCard(study, height)),
    ...curves.map((curve) => (height) => renderCurveCard(curve, jobs, height)),
  ];
  const firstRow = h(
    ".split",
    first?.(280) ?? renderSetupSteps(true),
    renderAttentionCard(members, verdictsByDevice),
  );
  return [
    members.length ? [renderOverviewTiles(view, members), firstRow] : renderSetupSteps(false),
    rest.length > 0 &&
      h(
        ".cards.three",
        rest.map((draw) => draw(150)),
      ),
    jobs.length > 0 && renderJobsCard(jobs),
    studies.length > 0 && renderStudiesCard(studies),
    devices.length > 0 && renderDevicesCard(view, devices),
    renderClusterAndServerCards(view),
  ];
}
