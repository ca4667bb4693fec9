// Shared components. Every state has an icon and a label as well as a colour.
import { h, svg } from "./dom.js";
import { buildHref, buildHrefWith, getRoute, formatInteger, PLACEHOLDER } from "./format.js";

/** The views that `mecfl report` embedded in this file, or null on a live page. */
export const embeddedReport = JSON.parse(document.getElementById("report").textContent);

const ICON_PATHS = {
  tick: "M3 8.5l3.2 3.2L13 4.8",
  cross: "M4 4l8 8M12 4l-8 8",
  ring: "M8 3a5 5 0 100 10A5 5 0 008 3z",
  barred: "M8 2.5a5.5 5.5 0 100 11 5.5 5.5 0 000-11zM4.2 11.8l7.6-7.6",
  pause: "M5.5 3.5v9M10.5 3.5v9",
  play: "M5 3.5v9L12.5 8z",
  alert: "M8 3v6M8 12.5v.1",
  clock: "M8 2.5a5.5 5.5 0 100 11 5.5 5.5 0 000-11zM8 5.5V8l1.8 1.2",
};
const STATE_STYLES = {
  good: {
    tick: ["well", "idle", "online", "accepted", "done", "deployed"],
    play: ["running", "working"],
  },
  bad: { cross: ["rejected", "failed"], barred: ["quarantined", "expired"] },
  warn: {
    ring: ["offline", "unreachable"],
    alert: ["absent", "hot", "declining", "unusable", "reduced"],
    pause: ["resting"],
    clock: ["waiting", "late", "pending"],
  },
  plain: { barred: ["revoked", "excluded"], pause: ["stopped", "paused"], clock: ["queued"] },
};

export function getStateStyle(state) {
  for (const [tone, shapes] of Object.entries(STATE_STYLES)) {
    const shape = Object.keys(shapes).find((shape) => shapes[shape].includes(state));
    if (shape) return { tone, shape };
  }
  return { tone: "plain", shape: "ring" };
}

export function renderIcon(shape) {
  const box = { class: "icon", viewBox: "0 0 16 16", "aria-hidden": "true" };
  return svg("svg", box, svg("path", { d: ICON_PATHS[shape] }));
}

export function renderBadge(state) {
  const { tone, shape } = getStateStyle(state);
  return h(`span.badge.${tone}`, renderIcon(shape), state);
}

/** Renders `text`, with the spans between backticks as code. */
export function renderInlineCode(text) {
  return text.split("`").map((part, index) => (index % 2 ? h("code", part) : part));
}

export function renderLink(kind, name, text = name) {
  const exists = !embeddedReport || (kind === "job" && Object.hasOwn(embeddedReport.views, name));
  return exists ? h("a.name", { href: buildHref({ [kind]: name }) }, text) : h("span.name", text);
}

/** Renders links to the first `limit` devices, and counts the rest. */
export function renderDeviceLinks(names, limit = 6) {
  const lastIndex = Math.min(names.length, limit) - 1;
  const links = names
    .slice(0, limit)
    .map((name, index) => [
      index > 0 && " ",
      h("span.unbroken", renderLink("device", name), index < lastIndex && ","),
    ]);
  return [links, names.length > limit && ` and ${formatInteger(names.length - limit)} more`];
}

export function renderCard(title, aside, ...body) {
  return h("section.card", h("header", h("h2", title), aside && h(".aside", aside)), body);
}

export function renderHeading(title, state, ...captions) {
  return h(".heading", h("h1", title), state && renderBadge(state), h("p.muted", captions));
}

export function renderTile(label, value, caption) {
  return h(".tile", h(".label", label), h(".value", value), h(".remark", caption));
}

export function renderProgress(value, max, label) {
  return h("progress", { value, max, "aria-label": label });
}

/**
 * Columns are `[heading, renderCell(row), class]`.
 * On a narrow screen each row becomes a block, unless `className` is "compact".
 */
export function renderTable(columns, rows, className) {
  const visible = columns.filter(Boolean);
  const renderCells = (row) =>
    visible.map(([label, renderCell, kind]) => {
      const content = renderCell(row);
      const isBlank = content === PLACEHOLDER;
      return h("td", { "data-label": label, "data-blank": isBlank, class: kind }, content);
    });
  const headings = visible.map(([label, , kind]) => h("th", { class: kind }, label));
  return h(
    "table",
    { class: className },
    h("thead", h("tr", headings)),
    h(
      "tbody",
      rows.map((row) => h("tr", renderCells(row))),
    ),
  );
}

export function renderButton(text, changes) {
  return changes
    ? h("a.button", { href: buildHrefWith(changes) }, text)
    : h("span.button.off", text);
}

/** Returns the rows of the page that the route selects under `key`, and the pager element. */
export function paginateRows(rows, key, size) {
  const last = embeddedReport ? 0 : Math.max(0, Math.ceil(rows.length / size) - 1);
  if (last === 0) return [rows, null];
  const page = Math.min(Math.max(0, parseInt(getRoute()[key]) || 0), last);
  const visible = rows.slice(page * size, (page + 1) * size);
  const range = `${formatInteger(page * size + 1)}–${formatInteger(page * size + visible.length)}`;
  const pager = h(
    "nav.pager",
    h("span.muted", `${range} of ${formatInteger(rows.length)}`),
    renderButton("Previous", page > 0 && { [key]: page - 1 }),
    renderButton("Next", page < last && { [key]: page + 1 }),
  );
  return [visible, pager];
}
