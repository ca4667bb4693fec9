// The overview's tables of jobs, studies, clusters and servers.
import { h } from "./dom.js";
import { capitalise, formatInteger, getScoreFormatter } from "./format.js";
import {
  paginateRows,
  renderBadge,
  renderCard,
  renderInlineCode,
  renderLink,
  renderTable,
} from "./widgets.js";

export function renderJobsCard(jobs) {
  const [visibleRows, pager] = paginateRows([...jobs].reverse(), "jobs", 10);
  const getBaseline = ({ tracks, metric }) =>
    tracks.length === 1 ? tracks[0].quality.baseline?.[metric] : null;
  const getWarning = (job) =>
    job.tracks.flatMap((model) => [model.warning, model.site_warning]).find(Boolean);
  const renderDetail = (job) => [
    getWarning(job) && h("p.warn", capitalise(getWarning(job))),
    job.detail && renderInlineCode(job.detail),
  ];
  const columns = [
    ["Job", (job) => renderLink("job", job.name), "title"],
    ["State", (job) => renderBadge(job.state), "state"],
    ["Cluster", (job) => job.cluster],
    ["Round", (job) => `${formatInteger(job.round)} of ${formatInteger(job.rounds)}`, "number"],
    [
      "Score",
      (job) => [job.accuracy != null && `${job.score} `, getScoreFormatter(job)(job.accuracy)],
      "number",
    ],
    ["Baseline", (job) => getScoreFormatter(job)(getBaseline(job)), "number"],
    ["Personalised", (job) => getScoreFormatter(job)(job.personal_accuracy), "number"],
    visibleRows.some((job) => job.detail || getWarning(job)) && ["Detail", renderDetail, "wide"],
  ];
  return renderCard("Jobs", null, renderTable(columns, visibleRows), pager);
}

export function renderStudiesCard(studies) {
  const columns = [
    ["Study", (study) => renderLink("study", study.name), "title"],
    ["State", (study) => renderBadge(study.state), "state"],
    ["Cluster", (study) => study.cluster],
    ["Trials", (study) => formatInteger(study.trials), "number"],
    [
      "Rounds",
      (study) => `${formatInteger(study.rounds_spent)} of ${formatInteger(study.budget_rounds)}`,
      "number",
    ],
    studies.some((study) => study.detail) && [
      "Detail",
      (study) => study.detail && renderInlineCode(study.detail),
      "wide",
    ],
  ];
  return renderCard("Studies", null, renderTable(columns, [...studies].reverse()));
}

export function renderClusterAndServerCards({ clusters, servers }) {
  const [visibleRows, pager] = paginateRows(clusters, "clusters", 10);
  const clusterColumns = [
    ["Cluster", (cluster) => cluster.name, "title"],
    [
      "Online",
      (cluster) => `${formatInteger(cluster.online)} of ${formatInteger(cluster.devices)}`,
      "number",
    ],
    ["Job", (cluster) => (cluster.job ? renderLink("job", cluster.job) : "none")],
  ];
  const serverColumns = [
    ["Server", (server) => server.name, "title fixed"],
    ["State", (server) => renderBadge(server.state), "state"],
    ["Devices", (server) => formatInteger(server.devices), "number"],
    ["Address", (server) => server.addresses.join(", ") || "–"],
  ];
  return h(
    ".cards",
    clusters.length > 0 &&
      renderCard("Clusters", null, renderTable(clusterColumns, visibleRows), pager),
    renderCard("Servers", null, renderTable(serverColumns, servers)),
  );
}
