// The audit log: its page, and the table that a device's page also has.
import { h } from "./dom.js";
import { capitalise, formatCount, formatTimestamp } from "./format.js";
import { paginateRows, renderButton, renderCard, renderHeading, renderTable } from "./widgets.js";

export function renderAuditTable(entries) {
  const renderSubject = (entry) => h("span.subject", entry.subject);
  const columns = [
    ["Action", (entry) => [capitalise(entry.action), " ", renderSubject(entry)], "title"],
    ["Time", (entry) => formatTimestamp(entry.time), "fixed"],
    ["Actor", (entry) => h("span.unbroken", entry.actor)],
    ["Detail", (entry) => entry.detail, "wide names"],
  ];
  return renderTable(columns, entries);
}

export function renderAuditPage({ entries, earlier }) {
  const [visibleRows, pager] = paginateRows([...entries].reverse(), "entries", 50);
  return [
    renderHeading(
      "Audit log",
      null,
      "Enrolments, revocations and operators' actions, signed by the servers",
    ),
    renderCard(
      "Newest first",
      formatCount(entries.length, "record"),
      renderAuditTable(visibleRows),
      pager,
    ),
    earlier > 0 && h("nav.pager", renderButton("Older records", { round: earlier, entries: null })),
  ];
}
