// p50 and p99 of the listed runs over time. Places are in percent, so it fits any width and its text keeps its size.

import { reportAddress } from "./api.js";
import { count, duration, element, show, when } from "./dom.js";

const LOG_FROM = 30; // Past this ratio of the highest to the lowest, a linear axis would flatten p50.
const MOST_VALUES = 12;
const MOST_MARKS = 24;
const RELEASE_KEY = /release|version|commit|revision|build|^(sha|tag|image)$/i;

let chosenKey = null; // The label that the reader has asked to follow.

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

// The runs that have a label, cut where its value changes.
function stretches(runs, key) {
  const found = [];
  for (const run of runs.filter((each) => Object.hasOwn(each.labels, key))) {
    if (found.at(-1)?.value !== run.labels[key]) found.push({ value: run.labels[key], runs: [] });
    found.at(-1).runs.push(run);
  }
  return found;
}

// The likeliest to name releases first: by its own name, and then by changing seldom, but changing.
function labelKeys(runs) {
  const rank = (key) => [!/^release$/i.test(key), !RELEASE_KEY.test(key), stretches(runs, key).length < 2, stretches(runs, key).length];
  const ranked = [...new Set(runs.flatMap((run) => Object.keys(run.labels)))].sort().map((key) => ({ key, rank: rank(key) }));
  ranked.sort((one, other) => one.rank.map((part, index) => part - other.rank[index]).find(Boolean) ?? 0);
  return ranked.map(({ key }) => key);
}

// A row for each value: its whole name, over a bar under each stretch of its runs. Of too many, the slowest are shown.
function valueRows(all, across) {
  const values = [...Map.groupBy(all, ({ value }) => value)];
  const worst = ([, own]) => Math.max(...own.flatMap(({ runs }) => runs.map((run) => run.summary.p99_ms)));
  const shown = values.toSorted((one, other) => worst(other) - worst(one)).slice(0, MOST_VALUES);
  const rows = values.filter((each) => shown.includes(each)).map(([value, own]) => {
    const spans = own.map(({ runs }) => [across(runs[0]), across(runs.at(-1))]);
    const [from, to] = spans[0];
    const place = from < 0.5 ? `margin-left: ${percent(from)}` : `margin-right: ${percent(1 - to)}; text-align: right`;
    const bars = spans.map(([start, end]) => element("i", { style: `left: ${percent(start)}; width: ${percent(end - start)}` }));
    return element("div", { className: "value" }, element("span", { style: place }, value), ...bars);
  });
  const hidden = values.length - shown.length;
  return element("div", { className: "values" }, ...rows, hidden && element("div", { className: "soft" }, `and ${hidden} more with a lower p99`));
}

function keyChooser(keys, key, redraw) {
  const options = keys.map((each) => element("option", { value: each, defaultSelected: each === key }, each));
  function onchange({ target }) {
    chosenKey = target.value;
    redraw();
  }
  return element("label", {}, "By label ", element("select", { onchange }, ...options));
}

function timeTicks(start, end) {
  const hours = (end - start) / 3_600_000;
  const [from, to] = hours > 24 * 6 ? [0, 10] : hours > 0.2 ? [5, 16] : [11, 19];
  return [0, 1, 2, 3, 4].map((index) => shape("text",
    { x: percent(index / 4), y: "100%", dy: 18, class: index % 2 ? "wide" : "", "text-anchor": ["start", "middle", "end"][Math.floor((index + 2) / 3)] },
    new Date(start + ((end - start) * index) / 4).toISOString().slice(from, to).replace("T", " ")));
}

function tooltip({ run, time, labels, summary }, percentile) {
  const latency = `${percentile} ${duration(summary[`${percentile}_ms`])} a ${summary.unit}`;
  return [run, when(time), ...Object.entries(labels).map((pair) => pair.join("=")), latency].join("\n");
}

export function drawChart(figure, listed) {
  const runs = listed.filter((run) => run.summary?.p50_ms > 0 && Date.parse(run.time)).sort((a, b) => Date.parse(a.time) - Date.parse(b.time));
  // Its room is kept while runs wait, or the rows would jump under the pointer.
  figure.hidden = runs.length + listed.filter((run) => run.pending).length < 2;
  const legend = (name) => element("b", { className: name }, `● ${name}`);
  const plot = (...shapes) => element("div", { className: "plot" }, shape("svg", { role: "group", "aria-label": "p50 and p99 over time" }, ...shapes));
  if (runs.length < 2) {
    const waiting = shape("text", { x: "50%", y: "50%", "text-anchor": "middle" }, "Waiting for two runs to be analysed…");
    return show(figure, element("figcaption", {}, legend("p99"), legend("p50")), plot(waiting));
  }
  const [start, end] = [runs[0], runs.at(-1)].map((run) => Date.parse(run.time));
  const across = (run) => (end > start ? (Date.parse(run.time) - start) / (end - start) : 0.5);
  const axis = latencyAxis(Math.min(...runs.map((run) => run.summary.p50_ms)), Math.max(...runs.map((run) => run.summary.p99_ms)));
  const down = (ms) => percent(1 - axis.height(ms));

  const grid = axis.ticks.flatMap((ms) => [
    shape("line", { x1: 0, x2: "100%", y1: down(ms), y2: down(ms) }),
    shape("text", { x: -9, y: down(ms), dy: 4, "text-anchor": "end" }, duration(ms)),
  ]);
  const keys = labelKeys(runs);
  const key = keys.includes(chosenKey) ? chosenKey : keys[0];
  const labelled = stretches(runs, key);
  const changes = labelled.length > MOST_MARKS ? [] : labelled.slice(1).map((stretch) => percent(across(stretch.runs[0])));
  const marks = changes.map((x) => shape("line", { class: "mark", x1: x, x2: x, y1: 0, y2: "100%" }));
  const series = ["p50", "p99"].map((name) => {
    const points = runs.map((run) => ({ run, x: percent(across(run)), y: down(run.summary[`${name}_ms`]) }));
    const lines = points.slice(1).map(({ x, y }, index) => shape("line", { x1: points[index].x, y1: points[index].y, x2: x, y2: y }));
    const dots = points.map(({ run, x, y }) => shape("a", { href: reportAddress(run.run), tabindex: -1 },
      shape("title", {}, tooltip(run, name)),
      shape("circle", { cx: x, cy: y, r: runs.length > 60 ? 2 : 3 })));
    return shape("g", { class: name }, ...lines, ...dots);
  });
  const caption = [
    runs.length < listed.length ? `${runs.length} of the ${listed.length} runs below` : `the ${count(runs.length, "run")} below`,
    "in UTC",
    axis.isLog && "on a log scale",
  ];
  show(figure,
    element("figcaption", {}, legend("p99"), legend("p50"), element("span", {}, caption.filter(Boolean).join(", ")),
      key && keyChooser(keys, key, () => drawChart(figure, listed))),
    plot(...grid, ...timeTicks(start, end), ...marks, ...series),
    key && valueRows(labelled, across));
}
