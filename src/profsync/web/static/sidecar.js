// What only a sidecar has: its status, and taking a capture.

import { ask, explain, reportAddress } from "./api.js";
import { $, count, duration, element, show, size, when } from "./dom.js";
import { refreshRuns } from "./runs.js";

const NAME = /^[A-Za-z0-9_-][A-Za-z0-9._-]{0,127}$/;
const NAME_RULE = "can hold up to 128 letters, digits, dots, underscores and hyphens, and cannot start with a dot";

let longest = 60;
let followed = null; // The id of the capture that is shown, until the logdir has it or it has failed.

export async function showSidecar(status) {
  longest = status.max_duration_seconds;
  $("#sidecar").hidden = false;
  showHealth(status);
  const { progress } = status;
  $("#capture").disabled = Boolean(progress);
  for (const part of ["#stop", "#cancel", "#progress"]) $(part).hidden = !progress;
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
    error && element("p", { className: "banner" }, explain(error, { ofCapture: true }))));
  $("#errors").hidden = !errors.length;
  show($("#errors summary"), `Past errors (${errors.length})`);
  show($("#errors ul"), ...errors.map((error) => element("li", {}, `${when(error.time)}: ${explain(error, { ofCapture: true })}`)));
}

const tell = (className, ...parts) => show($("#outcome"), element("span", { className }, ...parts));

function showProgress({ id, run, elapsed_seconds: elapsed, seconds, until_slower_than_ms: threshold, worst_ms: worst }) {
  followed = id;
  show($("#stop"), threshold ? "Stop" : "Stop and keep"); // A hunt keeps only what it was waiting for.
  const isTimed = elapsed < seconds;
  if (isTimed) $("#progress").value = elapsed / seconds;
  else $("#progress").removeAttribute("value");
  const name = element("b", {}, run);
  const time = `${elapsed < 120 ? `${Math.floor(elapsed)} s` : duration(Math.floor(elapsed / 6) * 6000)} of ${duration(seconds * 1000)}`;
  const seen = worst === null ? "No request seen yet." : `Worst so far: ${duration(worst)}.`;
  if (threshold) tell("", name, `: waiting for a request over ${duration(threshold)}, ${time}. ${seen}`);
  else tell("", name, isTimed ? `: recording, ${time}.` : ": collecting and publishing…");
}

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
  if (state === "cancelled") tell("", `${run} was cancelled, and nothing was kept.`);
  else if (state === "spooled") tell("", `${run} is safe in the spool, and will be shipped once the logdir takes it. `, report);
  else if (error) tell(error.code === "no_slow_request" ? "" : "bad", explain(error, { ofCapture: true }));
  else {
    const [{ events, hunt, warnings }] = hosts;
    const notes = [hunt?.verdict, ...warnings.map((warning) => `Note: ${warning}.`)].filter(Boolean).map((text) => `${text} `);
    tell("", element("span", { className: "good" }, `Captured ${run}${events === null ? "" : `: ${count(events, "event")}`}. `), ...notes, report);
  }
  refreshRuns();
}

// Returns the request's body, or throws what is wrong in the form's own words.
function readForm() {
  function check(field, isRight, message) {
    $(field).ariaInvalid = !isRight;
    if (!isRight) $(field).focus();
    if (!isRight) throw new Error(message);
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
  const pairs = $("#labels").value.split(/[\s,]+/).filter(Boolean).map((pair) => /^([^=]*)=(.*)$/.exec(pair)?.slice(1));
  check("#labels", pairs.every(Boolean), "Write labels like release=v2 zone=a.");
  check("#labels", pairs.every(([key]) => NAME.test(key)), `The part of a label before = ${NAME_RULE}.`);
  return { ...body, name: name || null, labels: Object.fromEntries(pairs) };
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
    const body = readForm();
    $("#capture").disabled = true;
    tell("", "Starting…");
    followed = await ask("captures", { method: "POST", body }).then(({ id }) => id, (error) => {
      tell("");
      throw error;
    });
  });
  $("#stop").onclick = acting(() => followed && ask(`captures/${followed}/stop`, { method: "POST" }));
  $("#cancel").onclick = acting(() => followed && ask(`captures/${followed}`, { method: "DELETE" }));
  $("#slower").oninput = () => {
    $("#seconds").disabled = isHunt();
    $("#patience").hidden = !isHunt();
  };
}
