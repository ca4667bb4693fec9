// DOM construction and patching. A string always becomes a text node and is never parsed as HTML.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";

function fillElement(node, attributes, children) {
  for (const [key, value] of Object.entries(attributes)) {
    if (typeof value === "function") node[key] = value;
    else if (value != null && value !== false) node.setAttribute(key, value);
  }
  node.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}

/** Creates an element, as in hyperscript: `h("p.note", {title: "x"}, "text")`. Attributes are optional. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  const node = document.createElement(tag || "div");
  return fillElement(node, { class: classes.join(" ") || null, ...attributes }, rest);
}

export function svg(tag, attributes, ...children) {
  return fillElement(document.createElementNS(SVG_NAMESPACE, tag), attributes, children);
}

/** Creates a container that `paint(width)` fills after layout has determined its width. */
export function createPlot(paint) {
  return h(".plot", { paint });
}

/** Updates the children of `node` in place, which preserves focus and selection. */
export function patchChildren(node, children) {
  const oldNodes = [...node.childNodes];
  children.forEach((newNode, index) => {
    if (!oldNodes[index]) node.append(newNode);
    else if (oldNodes[index].nodeName !== newNode.nodeName) oldNodes[index].replaceWith(newNode);
    else patchNode(oldNodes[index], newNode);
  });
  oldNodes.slice(children.length).forEach((extra) => extra.remove());
}

function patchNode(node, newNode) {
  if (node.nodeType === Node.TEXT_NODE) {
    if (node.data !== newNode.data) node.data = newNode.data;
    return;
  }
  for (const name of node.getAttributeNames()) {
    if (!newNode.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of newNode.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  for (const key of ["paint", "getTooltip", "onclick", "oninput"]) node[key] = newNode[key];
  if (!newNode.paint) patchChildren(node, [...newNode.childNodes]);
}

export function paintPlots(root) {
  const plots = [...root.querySelectorAll(".plot")];
  const widths = plots.map((plot) => plot.clientWidth); // read all first: one reflow
  plots.forEach((plot, index) => patchChildren(plot, [plot.paint(Math.max(widths[index], 100))]));
}
