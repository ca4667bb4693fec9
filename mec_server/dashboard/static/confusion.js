// A confusion matrix. A cell's shade is its share of its row, so that rare classes are visible.
import { createPlot, h, svg } from "./dom.js";
import { formatInteger, formatPercent } from "./format.js";
import { renderCard } from "./widgets.js";

const CHARACTER_WIDTH = 6.5; // typical, in pixels
const [MAX_MATRIX_CELL_WIDTH, MAX_MATRIX_CELL_HEIGHT, MIN_MATRIX_CELL_HEIGHT] = [110, 44, 15];
const MAX_LABEL_LENGTH = 16;

const truncateLabel = (text, length) =>
  [...text].length > length ? `${[...text].slice(0, length - 1).join("")}…` : text;

function drawMatrixCell({ count, share, isCorrect }, x, y, width, height) {
  const label = formatInteger(count);
  const hasRoom = CHARACTER_WIDTH * label.length + 2 <= width;
  const tone = count ? (isCorrect ? "blue" : "red") : "grey";
  const box = { x: x + 0.5, y: y + 0.5, width: width - 1, height: height - 1, rx: 2 };
  const opacity = count ? 0.1 + 0.45 * Math.sqrt(share) : 0.07;
  const position = { x: x + width / 2, y: y + height / 2 + 4, "text-anchor": "middle" };
  return [
    svg("rect", { class: `shade ${tone}`, ...box, "fill-opacity": opacity.toFixed(2) }),
    count > 0 && hasRoom && svg("text", { class: "count", ...position }, label),
  ];
}

function paintMatrix(rowNames, columnNames, cells, width) {
  const labelLength = Math.min(
    MAX_LABEL_LENGTH,
    Math.floor(width / 4 / CHARACTER_WIDTH),
    Math.max(...columnNames.map((name) => name.length)),
  );
  const labelWidth = CHARACTER_WIDTH * labelLength + 10;
  const cellWidth = Math.min(MAX_MATRIX_CELL_WIDTH, (width - labelWidth) / columnNames.length);
  const fittingHeight = Math.min(cellWidth, MAX_MATRIX_CELL_HEIGHT, 280 / rowNames.length);
  const cellHeight = Math.max(MIN_MATRIX_CELL_HEIGHT, fittingHeight);
  const isRotated = labelWidth - 8 > cellWidth;
  const top = isRotated ? labelWidth : 20;
  const drawColumnLabel = (name, column) => {
    const x = labelWidth + (column + 0.5) * cellWidth;
    const position = isRotated
      ? { transform: `translate(${x + 4} ${top - 6}) rotate(-90)` }
      : { x, y: top - 7, "text-anchor": "middle" };
    return svg("text", position, truncateLabel(name, Math.max(2, labelLength)));
  };
  const drawRow = (name, row) => {
    const y = top + row * cellHeight;
    const position = { x: labelWidth - 7, y: y + cellHeight / 2 + 4, "text-anchor": "end" };
    return [
      svg("text", position, truncateLabel(name, Math.max(2, labelLength))),
      cells[row].map((cell, column) =>
        drawMatrixCell(cell, labelWidth + column * cellWidth, y, cellWidth, cellHeight),
      ),
    ];
  };
  const getTooltip = (x, y) => {
    const clamp = (index, count) => Math.min(count - 1, Math.max(0, Math.floor(index)));
    const row = clamp((y - top) / cellHeight, rowNames.length);
    const column = clamp((x - labelWidth) / cellWidth, columnNames.length);
    const { count, share } = cells[row][column];
    return {
      x: labelWidth + (column + 0.5) * cellWidth,
      y: top + (row + 0.5) * cellHeight,
      text: `${rowNames[row]} predicted as ${columnNames[column]}\n${formatInteger(count)} (${formatPercent(share)})`,
    };
  };
  const height = top + rowNames.length * cellHeight;
  return svg(
    "svg",
    { width, height, role: "img", "aria-label": "Confusion matrix", getTooltip },
    columnNames.map(drawColumnLabel),
    rowNames.map(drawRow),
  );
}

export function renderConfusionCard({ classes, class_count: classCount, counts, other }) {
  const hasOther = other.some(Boolean);
  const cells = counts.map((rowCounts, row) => {
    const allCounts = hasOther ? [...rowCounts, other[row]] : rowCounts;
    const total = allCounts.reduce((sum, count) => sum + count, 0);
    return allCounts.map((count, column) => ({
      count,
      share: total ? count / total : 0,
      isCorrect: row === column,
    }));
  });
  const columnNames = hasOther ? [...classes, "(other)"] : classes;
  return renderCard(
    "Confusion matrix",
    "Rows are true classes, columns predictions",
    createPlot((width) => paintMatrix(classes, columnNames, cells, width)),
    classes.length < classCount &&
      h("p.note", `The ${classes.length} most often confused of ${classCount} classes.`),
  );
}
