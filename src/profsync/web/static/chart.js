// p50 and p99 of the listed runs over time. Places are in percent, so it fits any width and its text keeps its size.

import { reportAddress } from "./api.js";
import { count, duration, element, show, when } from "./dom.js";

const LOG_FROM = 30; // Past this ratio of the highest to the lowest, a linear axis would flatten p50.
const MOST_MARKS = 6;

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const percent = (share) => `${(share * 100).toFixed(2)}%`;

// Returns the ticks, and a function from a latency to its height, from 0 to 1.
function latencyAxis(low, high) {
  if (high > LOG_FROM * low) {
    const [first, last] = [Math.floor(Math.log10(low)), Math.ceil(Math.log10(high))];
    const ticks = Array.from({ length: last - first + 1 }, (_, index) => 10 ** (first + index));
    return { ticks, isLog: true, height: (ms) => (Math.log10(ms) - first) / (last - first) };
  }
  const step = [1, 2, 5, 10].map((times) => times * 10 ** Math.floor(Math.log10(high / 4))).find((size) => 4 * size >= high);
  const ticks = Array.from({ length: Math.ceil(high / step) + 1 }, (_, index) => index * step);
  return { ticks, height: (ms) => ms / ticks.at(-1) };
}

// A release shows as a label that changes seldom, and never back. Returns that label's key, and where each value begins.
function releases(runs) {
  const candidates = [...new Set(runs.flatMap((run) => Object.keys(run.labels)))].map((key) => {
    const labelled = runs.filter((run) => Object.hasOwn(run.labels, key));
    const firsts = labelled.filter((run, index) => run.labels[key] !== labelled[index - 1]?.labels[key]);
    const neverBack = new Set(firsts.map((run) => run.labels[key])).size === firsts.length;
    return { key, firsts: neverBack && 2 * labelled.length > runs.length ? firsts : [] };
  });
  const usable = candidates.filter(({ firsts }) => firsts.length > 1 && firsts.length <= MOST_MARKS);
  return usable.sort((one, other) => one.firsts.length - other.firsts.length)[0] ?? { firsts: [] };
}

function timeTicks(start, end) {
  const hours = (end - start) / 3_600_000;
  const [from, to] = hours > 24 * 6 ? [0, 10] : hours > 0.2 ? [5, 16] : [11, 19];
  return [0, 1, 2, 3, 4].map((index) => shape("text",
    { x: percent(index / 4), y: "100%", dy: 18, class: index % 2 ? "wide" : "", "text-anchor": ["start", "middle", "end"][Math.floor((index + 2) / 3)] },
    new Date(start + ((end - start) * index) / 4).toISOString().slice(from, to).replace("T", " ")));
}

export function drawChart(figure, listed) {
  const runs = listed.filter((run) => run.summary?.p50_ms > 0 && Date.parse(run.time)).sort((a, b) => Date.parse(a.time) - Date.parse(b.time));
  // Its room is kept while runs wait, or the rows would jump under the pointer.
  figure.hidden = runs.length + listed.filter((run) => run.pending).length < 2;
  const key = (name) => element("b", { className: name }, `● ${name}`);
  const plot = (...shapes) => element("div", { className: "plot" }, shape("svg", { role: "group", "aria-label": "p50 and p99 over time" }, ...shapes));
  if (runs.length < 2) {
    const waiting = shape("text", { x: "50%", y: "50%", "text-anchor": "middle" }, "Waiting for two runs to be analysed…");
    return show(figure, element("figcaption", {}, key("p99"), key("p50")), plot(waiting));
  }
  const [start, end] = [runs[0], runs.at(-1)].map((run) => Date.parse(run.time));
  const across = (run) => (end > start ? (Date.parse(run.time) - start) / (end - start) : 0.5);
  const axis = latencyAxis(Math.min(...runs.map((run) => run.summary.p50_ms)), Math.max(...runs.map((run) => run.summary.p99_ms)));
  const down = (ms) => percent(1 - axis.height(ms));

  const grid = axis.ticks.flatMap((ms) => [
    shape("line", { x1: 0, x2: "100%", y1: down(ms), y2: down(ms) }),
    shape("text", { x: -9, y: down(ms), dy: 4, "text-anchor": "end" }, duration(ms)),
  ]);
  const release = releases(runs);
  const marks = release.firsts.flatMap((run, index) => {
    const [x, next] = [across(run), release.firsts[index + 1]];
    const room = (next ? across(next) : 1.1) - x;
    const name = shape("text", { x: percent(x), y: -9, class: room < 0.2 ? "wide" : "", "text-anchor": x > 0.9 ? "end" : "start" },
      run.labels[release.key].slice(0, 10));
    return [shape("line", { class: "mark", x1: percent(x), x2: percent(x), y1: -5, y2: "100%" }), ...(room < 0.07 ? [] : [name])];
  });
  const series = ["p50", "p99"].map((name) => {
    const points = runs.map((run) => ({ run, x: percent(across(run)), y: down(run.summary[`${name}_ms`]) }));
    const lines = points.slice(1).map(({ x, y }, index) => shape("line", { x1: points[index].x, y1: points[index].y, x2: x, y2: y }));
    const dots = points.map(({ run, x, y }) => shape("a", { href: reportAddress(run.run), tabindex: -1 },
      shape("title", {}, `${run.run}\n${when(run.time)}\n${name} ${duration(run.summary[`${name}_ms`])} a ${run.summary.unit}`),
      shape("circle", { cx: x, cy: y, r: runs.length > 60 ? 2 : 3 })));
    return shape("g", { class: name }, ...lines, ...dots);
  });
  const caption = [
    runs.length < listed.length ? `${runs.length} of the ${listed.length} runs below` : `the ${count(runs.length, "run")} below`,
    "in UTC",
    axis.isLog && "on a log scale",
    release.key && `marked where ${release.key} changes`,
  ];
  show(figure,
    element("figcaption", {}, key("p99"), key("p50"), element("span", {}, caption.filter(Boolean).join(", "))),
    plot(...grid, ...timeTicks(start, end), ...marks, ...series));
}
