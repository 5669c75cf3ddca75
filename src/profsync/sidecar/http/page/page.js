// Names and labels are anyone's text, so they enter the page only as text nodes.
"use strict";

const $ = (selector) => document.querySelector(selector);
const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const MOST_HOSTS = 4;

let tensorboard = null;
let following = null;
let nextPage = null;

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(bytes || 1) / 10), 3);
  return `${+(bytes / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

async function api(path, method = "GET", body = null) {
  const token = sessionStorage.getItem("token");
  const headers = { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) };
  const response = await fetch(`v1/${path}`, { method, headers, body: body && JSON.stringify(body) });
  if (response.ok) return response;
  if (response.status === 401) {
    $("#sign-in").hidden = false;
    $("main").hidden = true;
    throw new Error(token ? "That token was refused." : "");
  }
  const problem = await response.json().catch(() => ({ detail: response.statusText, fix: "try again" }));
  throw new Error(`${problem.detail}. Fix: ${problem.fix}.`);
}

const json = async (...request) => (await api(...request)).json();

// Runs an action, and shows its failure in the given place.
function guarded(action, place = "#trouble") {
  return async (event) => {
    event?.preventDefault();
    try {
      await action();
    } catch (error) {
      const message = error instanceof TypeError ? "The sidecar does not answer." : error.message;
      Object.assign($(place), { textContent: message, className: "bad" });
    }
  };
}

async function showStatus() {
  const status = await json("status");
  $("#sign-in").hidden = true;
  $("main").hidden = false;
  $("#trouble").textContent = status.draining ? "This pod is shutting down." : "";
  $("#pod").textContent = status.pod;
  tensorboard = status.tensorboard_url;
  const { worker, spool, backlog } = status;
  const facts = [
    ["Worker", `${worker.address} ${worker.reachable ? "answers" : "does not answer"}`, worker.reachable ? "good" : "bad"],
    ["Spool", spool.path + (spool.cap ? ` (${size(spool.bytes)} of ${size(spool.cap)})` : "")],
    ["Logdir", status.logdir],
    ["Backlog", backlog.files ? `${backlog.files} files, oldest ${Math.round(backlog.oldest_seconds)} s` : "none",
      backlog.oldest_seconds > 30 ? "bad" : ""],
    ...status.triggers.map((trigger) => ["Trigger", `${trigger.rule}: ${trigger.state.replaceAll("_", " ")}`]),
  ];
  $("#status").replaceChildren(...facts.map(([term, text, className = ""]) =>
    element("div", {}, element("dt", {}, term), element("dd", { className }, text))));
  $("#errors").hidden = !status.errors.length;
  $("#errors summary").textContent = `Recent errors (${status.errors.length})`;
  $("#errors ul").replaceChildren(...status.errors.map((error) =>
    element("li", {}, `${error.time.slice(0, 19)} ${error.message}. Fix: ${error.fix}.`)));
  if (status.running_capture && !following) guarded(() => follow(status.running_capture, null), "#outcome")();
}

function runPath(run, rest, query = {}) {
  return `runs/${encodeURIComponent(run.name)}/${rest}?${new URLSearchParams({ prefix: run.prefix, ...query })}`;
}

// A plain link cannot carry the token.
async function download(run, name) {
  const url = URL.createObjectURL(await (await api(runPath(run, `files/${encodeURIComponent(name)}`))).blob());
  element("a", { href: url, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}

async function showReport(run) {
  const title = element("h2", {}, `Analysing ${run.run}…`);
  $("#report").replaceChildren(title);
  $("#report").hidden = false;
  const srcdoc = await (await api(runPath(run, "report", { format: "html" }))).text();
  title.textContent = `Report of ${run.run}`;
  $("#report").replaceChildren(title, element("iframe", { sandbox: "", title: "Report", srcdoc }));
  $("#report").scrollIntoView();
}

function link(text, action, place) {
  return element("button", { type: "button", className: "link", onclick: guarded(action, place) }, text);
}

function runRow(run) {
  const files = run.hosts.flatMap((host) => host.files.map((file) => link(file.name, () => download(run, file.name))));
  const traced = run.hosts.filter((host) => host.files.some((file) => file.name.endsWith(".xplane.pb")));
  const viewers = (tensorboard ? traced.slice(0, MOST_HOSTS) : []).map(({ host }) => {
    const query = new URLSearchParams({ run: run.run, tag: "trace_viewer@", host });
    const href = `${tensorboard}/data/plugin/profile/index.html?${query}`;
    return element("a", { href, target: "_blank", rel: "noopener" }, traced.length > 1 ? `Trace of ${host}` : "Trace viewer");
  });
  const labels = Object.entries(run.labels).map(([key, value]) => element("span", { className: "soft" }, `${key}=${value}`));
  const folded = element("details", {}, element("summary", {}, `${files.length} files`), ...files.map((f) => element("div", {}, f)));
  return element("tr", {},
    element("td", {}, element("span", {}, run.run), ...labels),
    element("td", {}, run.time.slice(0, 19).replace("T", " ")),
    element("td", { className: "number" }, run.events?.toLocaleString("en") ?? "–"),
    element("td", { className: "number" }, size(run.size)),
    element("td", {}, ...(files.length > 2 ? [folded] : files)),
    element("td", {}, link("Report", () => showReport(run), "#report h2"), ...viewers));
}

async function showRuns(after = null) {
  const page = await json(`runs?${new URLSearchParams(after ? { after } : {})}`);
  $("#runs")[after ? "append" : "replaceChildren"](...page.runs.map(runRow));
  nextPage = page.next;
  $("#more").hidden = !nextPage;
  Object.assign($("#runs-note"), { textContent: $("#runs").children.length ? "" : "No runs yet.", className: "soft" });
}

function describe(result) {
  if (result.error) return `${result.error.message}. Fix: ${result.error.fix}.`;
  const [host] = result.hosts;
  const events = host.events === null ? "" : `: ${host.events.toLocaleString("en")} events`;
  return [`Captured ${result.run}${events}.`, host.hunt?.verdict, ...host.warnings].filter(Boolean).join(" ");
}

function showBusy(id) {
  following = id;
  $("#capture").disabled = Boolean(id);
  for (const part of ["#stop", "#cancel", "#progress"]) $(part).hidden = !id;
}

// `ms` is null where the length is not known: a hunt, or a capture that someone else started.
async function follow(id, ms) {
  const began = performance.now();
  showBusy(id);
  try {
    let result;
    while ((result = await json(`captures/${id}`)).state === "running") {
      const share = (performance.now() - began) / ms;
      if (share < 1) $("#progress").value = share;
      else $("#progress").removeAttribute("value");
      const textContent = !ms ? "Capturing…" : share < 1 ? "Recording…" : "Collecting and publishing…";
      Object.assign($("#outcome"), { textContent, className: "" });
      await pause(200);
    }
    Object.assign($("#outcome"), { textContent: describe(result), className: result.error ? "bad" : "good" });
  } finally {
    showBusy(null);
  }
  await guarded(showRuns, "#runs-note")();
}

async function capture() {
  const duration_ms = Math.round($("#seconds").valueAsNumber * 1000);
  const until_slower_than_ms = $("#slower").valueAsNumber || null;
  const started = await json("captures", "POST", { duration_ms, until_slower_than_ms, name: $("#name").value || null });
  await follow(started.id, until_slower_than_ms ? null : duration_ms);
}

async function load() {
  await showStatus();
  await guarded(showRuns, "#runs-note")();
}

$("#token-form").onsubmit = guarded(() => {
  sessionStorage.setItem("token", $("#token").value.trim());
  return load();
});
$("#capture-form").onsubmit = guarded(capture, "#outcome");
$("#stop").onclick = guarded(() => api(`captures/${following}/stop`, "POST"), "#outcome");
$("#cancel").onclick = guarded(() => api(`captures/${following}`, "DELETE"), "#outcome");
$("#more").onclick = guarded(() => showRuns(nextPage), "#runs-note");
setInterval(() => document.hidden || $("main").hidden || guarded(showStatus)(), 3000);
guarded(load)();
