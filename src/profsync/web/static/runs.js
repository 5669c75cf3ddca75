// The list of runs: its filter, its rows, and choosing two to compare.

import { ask, explain, hasTrace, repeat, reportAddress, runPath, server, traceLink } from "./api.js";
import { drawChart } from "./chart.js";
import { $, button, count, duration, element, save, show, size, when } from "./dom.js";
import { keepAddress } from "./tensorboard.js";

const PAGE = 50;
const MOST_ROWS = 500;

const filter = { text: "", labels: [] };
let limit = PAGE;
let listed = [];
let chosen = []; // At most two, which a filter may hide.
const drawn = new Map(); // By run: its tbody, and the run as it shows it.

function filterQuery() {
  return new URLSearchParams([...(filter.text ? [["text", filter.text]] : []), ...filter.labels.map((pair) => ["label", pair])]);
}

export function readFilter(address) {
  Object.assign(filter, { text: address.get("text") ?? "", labels: address.getAll("label") });
  $("#filter").value = filter.text;
  drawFilter();
}

function changeFilter(change) {
  Object.assign(filter, change);
  limit = PAGE;
  history.replaceState(null, "", `#${filterQuery()}`);
  keepAddress();
  drawFilter();
  refreshRuns();
}

function drawFilter() {
  $("#chosen-labels").replaceChildren(...filter.labels.map((pair) => {
    const remove = () => changeFilter({ labels: filter.labels.filter((other) => other !== pair) });
    return Object.assign(button(`${pair} ×`, remove, "chip"), { ariaLabel: `Stop filtering by ${pair}` });
  }));
}

// Each answer is the whole list, so no order of clicks and answers can repeat a row.
export const refreshRuns = repeat(async () => {
  if ($("main").hidden || $("#home").hidden) return 1;
  const path = () => `overview?${filterQuery()}&limit=${limit}`;
  const asked = path();
  try {
    const overview = await ask(asked);
    if (asked !== path()) return 0;
    draw(overview);
    if (overview.error) return 2;
    return overview.unread || overview.total === null ? 0.3 : overview.runs.some((run) => run.pending) ? 1 : 3;
  } catch (error) {
    show($("#runs-fault"), error.code !== "no_answer" && error.message); // The top of the page says that.
    return 2;
  }
});

function draw({ logdir, runs, more, total, unread, error }) {
  listed = runs;
  const isFiltered = filter.text.trim() || filter.labels.length;
  const matching = isFiltered ? `${runs.length}${more || unread ? "+" : ""} of ` : "";
  show($("#count"), total ? `${matching}${total.toLocaleString("en")}` : "");
  show($("#runs-fault"), error && explain(error));
  drawRows();
  drawChart($("#chart"), runs);
  $("#more").hidden = !more || limit >= MOST_ROWS;
  let note = "";
  if (error) note = runs.length ? "The list may be out of date." : "";
  else if (total === null) note = `Listing ${logdir}…`;
  else if (unread) note = `Looking through ${count(unread, "more run")}…`;
  else if (!runs.length) note = total ? "No run matches." : `No runs yet in ${logdir}. They will appear here as they arrive.`;
  else if (more && limit >= MOST_ROWS) note = `These are the newest ${MOST_ROWS}. Filter to reach older ones.`;
  show($("#runs-note"), note);
}

// Only what has changed is touched, so that open files, the focus and a selection stay.
function drawRows() {
  const names = new Set(listed.map((run) => run.run));
  for (const [name, { body }] of drawn) {
    if (!names.has(name)) drawn.delete(name) && body.remove();
  }
  let before = $("#runs thead");
  for (const run of listed) {
    const { body, was } = drawn.get(run.run) ?? { body: element("tbody", {}, element("tr")) };
    drawn.set(run.run, { body, was: run });
    if (JSON.stringify(was) !== JSON.stringify(run)) redraw(body, row(run, body));
    if (body.children[1] && (was.size !== run.size || was.spooled !== run.spooled)) readDetails(run, body.children[1].firstChild);
    if (before.nextElementSibling !== body) before.after(body);
    before = body;
  }
  $("#runs").hidden = !listed.length;
  drawChosen();
}

function redraw(body, fresh) {
  const controls = (tr) => [...tr.querySelectorAll("a, button, input")];
  const focused = controls(body.firstChild).indexOf(document.activeElement);
  body.firstChild.replaceWith(fresh);
  controls(fresh)[focused]?.focus({ preventScroll: true });
}

function row(run, body) {
  const labels = Object.entries(run.labels).map(([key, value]) => {
    const pair = `${key}=${value}`;
    const narrow = () => changeFilter({ labels: [...filter.labels.filter((other) => !other.startsWith(`${key}=`)), pair] });
    return Object.assign(button(pair, narrow, "chip"), { title: "Show only the runs with this label" });
  });
  const figure = (title, ms) => {
    const cell = element("td", { className: "number" }, typeof ms === "number" && duration(ms));
    cell.dataset.title = title;
    return cell;
  };
  const details = button(run.hosts > 1 ? count(run.hosts, "host") : "Files", () => toggleDetails(run, body, details), "link");
  details.ariaExpanded = body.children.length > 1;
  const trace = server.tensorboard && run.hosts === 1 && run.trace_host;
  return element("tr", { className: "run" },
    element("td", { className: "pick" },
      element("input", { type: "checkbox", ariaLabel: `Compare ${run.run}`, title: "Compare", onchange: () => choose(run) })),
    element("td", { className: "name" },
      element("a", { href: reportAddress(run.run) }, run.run),
      element("div", { className: "soft" }, when(run.time)),
      run.spooled && element("div", { className: "bad" }, "In the spool, waiting for the logdir"),
      ...labels),
    element("td", { className: "verdict" }, ...verdict(run)),
    figure("p50", run.summary?.p50_ms),
    figure("p99", run.summary?.p99_ms),
    element("td", { className: "open" }, trace && element("a", traceLink(run.run, trace), "Trace"), details));
}

function verdict({ summary, pending, size: bytes }) {
  // A run can have both an error and a verdict, which is then of the hosts that could be read.
  if (summary) return [summary.error && element("div", { className: "bad" }, explain(summary.error)), summary.verdict];
  return [element("span", { className: "soft" }, pending ? "Waiting to be analysed…" : `A big run, of ${size(bytes)}: open its report to analyse it.`)];
}

function toggleDetails(run, body, toggle) {
  const open = body.children[1];
  toggle.ariaExpanded = !open;
  if (open) return open.remove();
  const cell = element("td", { colSpan: 6 }, element("p", { className: "soft" }, "Reading…"));
  body.append(element("tr", { className: "details" }, cell));
  readDetails(run, cell);
}

// What goes wrong here is told here, beside the click.
async function readDetails(run, cell) {
  try {
    const info = await ask(runPath(run.run));
    const warnings = info.warnings.map((warning) => element("li", { className: "soft" }, warning));
    cell.replaceChildren(element("ul", {}, ...info.hosts.map((host) => hostLine(run, host)), ...warnings));
  } catch (error) {
    cell.replaceChildren(element("p", { className: "bad", role: "alert" }, error.message));
  }
}

function hostLine(run, host) {
  const note = element("p", { role: "status" });
  // A plain link cannot carry the token.
  async function download(file) {
    show(note, element("span", { className: "soft" }, "Downloading…"));
    try {
      save(await ask(runPath(run.run, ["files", file.name]), { as: "blob", seconds: 0 }), file.name);
      show(note);
    } catch (error) {
      show(note, element("span", { className: "bad" }, error.message));
    }
  }
  return element("li", {},
    hasTrace(run, host) ? element("a", traceLink(run.run, host.host), `Trace of ${host.host}`) : element("b", {}, host.host),
    ...host.files.map((file) => button(`${file.name} (${size(file.size)})`, () => download(file), "link")),
    host.events !== null && element("span", { className: "soft" }, count(host.events, "event")),
    note);
}

function choose(run) {
  const others = chosen.filter((other) => other.run !== run.run);
  chosen = others.length < chosen.length ? others : [...others.slice(-1), run];
  drawChosen();
}

function drawChosen() {
  for (const [name, { body }] of drawn) body.querySelector("input").checked = chosen.some((run) => run.run === name);
  const [base, run] = chosen.toSorted((one, other) => (one.time + one.run < other.time + other.run ? -1 : 1));
  const clear = button("Clear", () => {
    chosen = [];
    drawChosen();
  });
  $("#compare").hidden = !base;
  const name = (each) => element("b", {}, each.run);
  if (run) {
    const compare = element("a", { className: "button main", href: reportAddress(run.run, base.run) }, "Compare");
    show($("#compare"), element("span", {}, name(run), " against the older ", name(base)), compare, clear);
  } else if (base) {
    show($("#compare"), element("span", {}, "Tick another run to compare with ", name(base)), clear);
  }
}

$("#filter").oninput = () => changeFilter({ text: $("#filter").value });
$("#more").onclick = () => {
  limit = Math.min((Math.floor(listed.length / PAGE) + 1) * PAGE, MOST_ROWS);
  refreshRuns();
};
