// Names and labels are anyone's text, so they enter the page only as text nodes and properties.

export const $ = (selector) => document.querySelector(selector);

export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}

export const button = (text, onclick, className = "") => element("button", { type: "button", className, onclick }, text);

// Leaves a node alone if it already shows this, so that a selection, the focus and a screen reader are not disturbed.
export function show(node, ...children) {
  const wanted = element("div", {}, ...children);
  if (wanted.innerHTML !== node.innerHTML) node.replaceChildren(...wanted.childNodes);
}

export function save(blob, name) {
  const url = URL.createObjectURL(blob);
  element("a", { href: url, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}

export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

export const when = (stamp) => `${stamp.slice(0, 19).replace("T", " ")} UTC`;

export function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(bytes || 1) / 10), 3);
  return `${+(bytes / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

export function duration(ms) {
  const [scale, unit] = ms >= 120_000 ? [60_000, "min"] : ms >= 1000 ? [1000, "s"] : ms >= 1 || !ms ? [1, "ms"] : [0.001, "us"];
  return `${+(ms / scale).toPrecision(3)} ${unit}`;
}
