// Entry point: polls the view that the URL fragment selects, and renders it.
import { renderAuditPage } from "./audit.js";
import { renderDevicePage } from "./devices.js";
import { h, paintPlots, patchChildren, svg } from "./dom.js";
import { capitalise, getRoute, formatTimestamp } from "./format.js";
import { renderOverviewPage } from "./overview.js";
import { renderJobPage } from "./job.js";
import { clearLoginToken, getLoginHeaders, storeLoginToken } from "./login.js";
import { renderModelsPage } from "./models.js";
import { renderStudyPage } from "./study.js";
import { renderIcon, renderInlineCode, embeddedReport } from "./widgets.js";

const [MIN_POLL_SECONDS, MAX_POLL_SECONDS] = [2, 5];
// The poll interval is this multiple of the render time: the browser may share the server's host.
const POLL_INTERVAL_FACTOR = 100;
const FETCH_TIMEOUT_SECONDS = 15;
const PAGES = {
  job: renderJobPage,
  device: renderDevicePage,
  study: renderStudyPage,
  audit: renderAuditPage,
  models: renderModelsPage,
  overview: renderOverviewPage,
};

const root = document.getElementById("page");
const tooltip = document.getElementById("tip");
let currentPage = {}; // `kind`, `name`, `url`, `view` and `receivedAt` of the last response
let isDisconnected = false;
let pollSeconds = MIN_POLL_SECONDS;
let pollTimer;

function getRequestedPage() {
  const route = getRoute();
  const kind = Object.keys(PAGES).find((kind) => route[kind]) ?? "overview";
  const query = new URLSearchParams({ name: route[kind] ?? "", round: route.round ?? 0 });
  const viewName = kind === "models" ? "versions" : kind;
  return { kind, name: route[kind], url: `api/${viewName}?${query}` };
}

function renderHeader() {
  const dots = [
    [8, 3.5],
    [3, 12],
    [13, 12],
  ].map(([cx, cy]) => svg("circle", { cx, cy, r: 3 }));
  const brand = [svg("svg", { viewBox: "0 0 16 16", "aria-hidden": "true" }, dots), "mecfl"];
  if (embeddedReport) {
    return h(
      "header.top",
      h("span.brand", brand),
      h("span.connection", formatTimestamp(embeddedReport.created_at)),
    );
  }
  const renderTab = (text, href, kind) =>
    h("a", { href, "aria-current": currentPage.kind === kind && "page" }, text);
  return h(
    "header.top",
    h("a.brand", { href: "#" }, brand),
    h(
      "nav",
      renderTab("Overview", "#", "overview"),
      renderTab("Models", "#models=all", "models"),
      renderTab("Audit log", "#audit=log", "audit"),
    ),
    h(
      isDisconnected ? "span.connection.bad" : "span.connection",
      renderIcon(isDisconnected ? "cross" : "play"),
      isDisconnected ? "Stale" : "Live",
    ),
  );
}

function renderPage() {
  const { kind, name, view, receivedAt } = currentPage;
  const lastUpdateText = receivedAt ? ` The data is from ${formatTimestamp(receivedAt)}.` : "";
  const outageNotice =
    isDisconnected &&
    h(
      "p.notice.outage",
      { role: "alert" },
      `The server does not respond; retrying.${lastUpdateText}`,
    );
  const errorNotice = view?.error && h("p.notice", renderInlineCode(capitalise(view.error)));
  patchChildren(root, [
    renderHeader(),
    h("div", outageNotice),
    h("main", errorNotice || (view && PAGES[kind](view))),
  ]);
  paintPlots(root);
  document.title = name && !["audit", "models"].includes(kind) ? `${name} · mecfl` : "mecfl";
}

async function refreshPage() {
  clearTimeout(pollTimer);
  if (document.hidden && currentPage.view) return; // a hidden tab does not poll
  const requestedPage = getRequestedPage();
  let view;
  try {
    // Resolve against the origin, because fetch rejects a URL that contains credentials.
    const url = new URL(requestedPage.url, location.origin + location.pathname);
    const response = await fetch(url, {
      headers: getLoginHeaders(),
      signal: AbortSignal.timeout(1000 * FETCH_TIMEOUT_SECONDS),
    });
    if (response.status === 401) clearLoginToken();
    view = response.status === 401 ? { error: await response.text() } : await response.json();
  } catch {
    view = null;
  }
  if (requestedPage.url !== getRequestedPage().url) return;
  clearTimeout(pollTimer);
  pollTimer = setTimeout(refreshPage, 1000 * pollSeconds);
  const hasPageChanged =
    requestedPage.kind !== currentPage.kind || requestedPage.name !== currentPage.name;
  isDisconnected = !view;
  if (view) currentPage = { ...requestedPage, view, receivedAt: Date.now() / 1000 };
  const startTime = performance.now();
  renderPage();
  const scaledSeconds = (POLL_INTERVAL_FACTOR * (performance.now() - startTime)) / 1000;
  pollSeconds = hasPageChanged
    ? MIN_POLL_SECONDS
    : Math.min(Math.max(scaledSeconds, MIN_POLL_SECONDS), MAX_POLL_SECONDS);
  if (hasPageChanged && view) scrollTo(0, 0);
}

function handleNavigation() {
  tooltip.hidden = true;
  if (embeddedReport) {
    const names = Object.keys(embeddedReport.views);
    const name = names.find((name) => name === getRoute().job) ?? names[0];
    const view = embeddedReport.views[name];
    const mapRounds = [view, ...view.earlier].map(({ evidence }) => evidence?.round);
    const earlier = view.earlier.find(({ map }) => map.rounds.includes(Number(getRoute().round)));
    currentPage = { kind: "job", name, view: { ...view, ...earlier, mapRounds } };
  }
  if (embeddedReport || currentPage.url === getRequestedPage().url) renderPage();
  else refreshPage();
}

function updateTooltip({ target, clientX, clientY }) {
  const chartElement = target.closest?.(".plot > svg");
  tooltip.hidden = !chartElement?.getTooltip;
  if (tooltip.hidden) return;
  const box = chartElement.getBoundingClientRect();
  const { x, y, text } = chartElement.getTooltip(clientX - box.left, clientY - box.top);
  tooltip.textContent = text;
  const maxLeft = document.documentElement.clientWidth - tooltip.offsetWidth - 8;
  const left = Math.max(8, Math.min(box.left + x - tooltip.offsetWidth / 2, maxLeft));
  tooltip.style.translate = `${left + scrollX}px ${box.top + y + scrollY - tooltip.offsetHeight - 12}px`;
  tooltip.style.setProperty("--arrow", `${box.left + x - left}px`);
}

addEventListener("hashchange", handleNavigation);
addEventListener("pointermove", updateTooltip);
addEventListener("pointerdown", updateTooltip);
addEventListener("resize", () => paintPlots(root));
addEventListener("visibilitychange", () => embeddedReport || refreshPage());
storeLoginToken();
handleNavigation();
