// What only a sidecar has: its status, and taking a capture.

import { ask, explain, reportAddress, runPath } from "./api.js";
import { $, count, duration, element, show, size, when } from "./dom.js";
import { refreshRuns } from "./runs.js";

const NAME = /^[A-Za-z0-9_-][A-Za-z0-9._-]{0,127}$/;
const NAME_RULE = "can hold up to 128 letters, digits, dots, underscores and hyphens, and cannot start with a dot";

let longest = 60;
let followed = null; // The id of the capture that is shown, until the logdir has it or it has failed.
let workerAnswers = true;

export async function showSidecar(status) {
  longest = status.max_duration_seconds;
  $("#sidecar").hidden = false;
  showHealth(status);
  const { progress } = status;
  $("#capture").disabled = Boolean(progress);
  for (const part of ["#stop", "#cancel", "#progress"]) $(part).hidden = !progress;
  $("#stop").disabled = progress?.state !== "running";
  $("#cancel").disabled = progress?.state === "cancelling";
  // A failure is old news once the worker is back, and stays among the past errors.
  if (status.worker.reachable && !workerAnswers && $("#outcome .bad")) tell("");
  workerAnswers = status.worker.reachable;
  if (progress) showProgress(progress);
  else if (followed) await showOutcome(followed);
}

function showHealth({ pod, worker, spool, backlog, logdir, logdir_error, triggers, errors }) {
  const facts = [
    ["Worker", `${worker.address} ${worker.reachable ? "answers" : "does not answer"}`, worker.reachable ? "good" : "bad"],
    ["Spool", spool.path + (spool.cap ? ` (${size(spool.bytes)} of ${size(spool.cap)})` : "")],
    ["Logdir", logdir + (logdir_error ? " cannot be written" : ""), logdir_error ? "bad" : ""],
    ["Backlog", backlog.files ? `${count(backlog.files, "file")}, oldest ${Math.round(backlog.oldest_seconds)} s` : "none",
      backlog.oldest_seconds > 30 ? "bad" : ""],
    ...triggers.map((trigger) => ["Trigger", `${trigger.rule}: ${trigger.state.replaceAll("_", " ")}`]),
  ];
  show($("#pod"), pod);
  show($("#status"), ...facts.map(([term, text, className = ""]) =>
    element("div", {}, element("dt", {}, term), element("dd", { className }, text))));
  show($("#faults"), ...[worker.error, logdir_error].map((error) =>
    error && element("p", { className: "banner" }, explain(error))));
  $("#errors").hidden = !errors.length;
  show($("#errors summary"), `Past errors (${errors.length})`);
  show($("#errors ul"), ...errors.map((error) => element("li", {}, `${when(error.time)}: ${explain(error)}`)));
}

const tell = (className, ...parts) => show($("#outcome"), element("span", { className }, ...parts));

function showProgress({ id, run, state, elapsed_seconds: elapsed, seconds, until_slower_than_ms: threshold, worst_ms: worst }) {
  followed = id;
  show($("#stop"), threshold ? "Stop" : "Stop and keep"); // A hunt keeps only what it was waiting for.
  const isTimed = elapsed < seconds && state === "running" && workerAnswers;
  if (isTimed) $("#progress").value = elapsed / seconds;
  else $("#progress").removeAttribute("value");
  const name = element("b", {}, run);
  const time = `${elapsed < 120 ? `${Math.floor(elapsed)} s` : duration(Math.floor(elapsed / 6) * 6000)} of ${duration(seconds * 1000)}`;
  const seen = worst === null ? "No request seen yet." : `Worst so far: ${duration(worst)}.`;
  if (state === "cancelling") tell("", name, ": cancelling…");
  else if (!workerAnswers) tell("", name, `: waiting for the worker, which does not answer, ${time}.`);
  else if (state === "stopping") tell("", name, ": stopping…");
  else if (threshold) tell("", name, `: waiting for a request over ${duration(threshold)}, ${time}. ${seen}`);
  else tell("", name, isTimed ? `: recording, ${time}.` : ": collecting and publishing…");
}

const now = () => when(new Date().toISOString());

async function showOutcome(id) {
  let result;
  try {
    result = await ask(`captures/${id}`);
  } catch (error) {
    if (!["not_found", "wrong_pod"].includes(error.code)) throw error;
    followed = null;
    return tell("", "The sidecar has restarted, or another has answered. If the capture was kept, it will be among the runs.");
  }
  const { state, run, error, hosts } = result;
  if (state === "running" || id !== followed) return;
  if (state !== "spooled") followed = null;
  const report = element("a", { href: reportAddress(run) }, "Open its report");
  if (state === "cancelled") tell("", `${run} was ${error.code === "cancelled" ? "cancelled" : "stopped"}, and nothing was kept.`);
  else if (state === "spooled") tell("", `${run} is safe in the spool, and will be shipped once the logdir takes it. `, report);
  else if (error?.code === "no_slow_request") tell("", `${run} ended at ${now()} with nothing to keep. ${explain(error)}`);
  else if (error) tell("bad", `${run} failed at ${now()}. ${explain(error)}`);
  else {
    const [{ events, hunt, warnings }] = hosts;
    const notes = [hunt?.verdict, ...warnings.map((warning) => `Note: ${warning}.`)].filter(Boolean).map((text) => `${text} `);
    tell("", element("span", { className: "good" }, `Captured ${run}${events === null ? "" : `: ${count(events, "event")}`}. `), ...notes, report);
  }
  refreshRuns();
}

// Returns the request's body, or throws what is wrong in the form's own words.
async function readForm() {
  function check(field, isRight, message) {
    $(field).ariaInvalid = !isRight;
    if (isRight) return;
    $(field).focus();
    throw new Error(message);
  }
  const number = (field, least, most, what) => {
    check(field, $(field).valueAsNumber >= least && $(field).valueAsNumber <= most, `${what} from ${least} to ${most}.`);
    return $(field).valueAsNumber;
  };
  for (const input of $("#capture-form").querySelectorAll("input")) input.ariaInvalid = false;
  const body = isHunt() ? {
    until_slower_than_ms: number("#slower", 0.001, longest * 500, "The request to wait for can take, in ms,"),
    give_up_after_ms: Math.round(number("#minutes", 0.01, 1440, "The minutes until it gives up can be") * 60_000),
  } : {
    duration_ms: Math.round(number("#seconds", 0.001, longest, "On this sidecar, the seconds can be") * 1000),
  };
  const name = $("#name").value.trim();
  check("#name", !name || NAME.test(name), `A run's name ${NAME_RULE}. Try ${name.replace(/[^\w.-]+/g, "-").replace(/^\.+/, "").slice(0, 128) || "my-run"}.`);
  check("#name", !name || !(await hasCaptured(name)), `This pod is already in a run named ${name}. Choose another name.`);
  const pairs = $("#labels").value.split(/[\s,]+/).filter(Boolean).map((pair) => /^([^=]*)=(.*)$/.exec(pair)?.slice(1));
  check("#labels", pairs.every(Boolean), "Write labels like release=v2 zone=a.");
  check("#labels", pairs.every(([key]) => NAME.test(key)), `The part of a label before = ${NAME_RULE}.`);
  return { ...body, name: name || null, labels: Object.fromEntries(pairs) };
}

// Other pods may join a run. A second capture of this one would be taken for another host.
async function hasCaptured(name) {
  const run = await ask(runPath(name), { seconds: 1 }).catch(() => null); // A logdir that is down must not stop a capture.
  const pod = $("#pod").textContent;
  return run?.hosts.some(({ host }) => [host, host.replace(/_\d+$/, "")].includes(pod)); // With or without a port.
}

const isHunt = () => $("#slower").value !== "" || $("#slower").validity.badInput;

export function startSidecar(refreshStatus) {
  const acting = (action) => async (event) => {
    event.preventDefault();
    try {
      await action();
    } catch (error) {
      if (error.code !== "no_answer") tell("bad", error.message); // The top of the page says that, for as long as it lasts.
    }
    refreshStatus();
  };
  $("#capture-form").onsubmit = acting(async () => {
    if ($("#capture").disabled) return;
    followed = null;
    $("#capture").disabled = true;
    const body = await readForm();
    tell("", "Starting…");
    followed = await ask("captures", { method: "POST", body }).then(({ id }) => id, (error) => {
      tell("");
      throw error;
    });
    $("#name").value = "";
  });
  const ending = (method, path) => acting(async () => {
    if (!followed) return;
    const asked = ask(`captures/${followed}${path}`, { method });
    setTimeout(refreshStatus, 100); // The answer to a cancel waits for the worker.
    await asked;
  });
  $("#stop").onclick = ending("POST", "/stop");
  $("#cancel").onclick = ending("DELETE", "");
  function showKind() {
    $("#seconds").disabled = isHunt();
    $("#patience").hidden = !isHunt();
  }
  $("#slower").oninput = showKind;
  addEventListener("pageshow", showKind); // After Back, a browser may have filled in the form.
}
