// Talking to the server, and addresses. All are relative, so that the page works under any prefix.

// What the server has said of itself.
export const server = { name: "The server", tensorboard: null, onRefused: () => {} };

// The server's fixes name the command line's options. These are fields of the capture form.
const FIELDS = { "--duration": "“Seconds”", "--until-slower-than": "the request to wait for", "--give-up-after": "“Give up after”" };

export function explain({ message, fix }) {
  const advice = fix.replace(/--[a-z-]+/g, (option) => FIELDS[option] ?? option);
  const whose = server.name === "The sidecar" && /(^| )--[a-z]/.test(advice) ? " (options are set where the sidecar is started)" : "";
  return `${message.replace(/^(the|there|this|no|cannot|a|an) /, (word) => word[0].toUpperCase() + word.slice(1))}. Fix: ${advice}${whose}.`;
}

// A header takes only bytes, and a token may hold any character.
const asBytes = (text) => String.fromCharCode(...new TextEncoder().encode(text.replace(/[\0\r\n]/g, "?")));

// Throws an Error whose message can be shown as it is.
export async function ask(path, { method = "GET", body = null, seconds = 20, as = "json" } = {}) {
  const token = server.token;
  const headers = { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${asBytes(token)}` }) };
  const signal = seconds ? AbortSignal.timeout(seconds * 1000) : null;
  let response;
  try {
    response = await fetch(`v1/${path}`, { method, headers, body: body && JSON.stringify(body), signal });
    if (response.ok) return await response[as]();
  } catch {
    throw Object.assign(new Error(`${server.name} does not answer.`), { code: "no_answer" });
  }
  const problem = await response.json().catch(() => ({}));
  if (problem.code === "unauthorized") server.onRefused(token);
  if (!problem.code) throw Object.assign(new Error(`${server.name} does not answer (HTTP ${response.status}).`), { code: "no_answer" });
  throw Object.assign(new Error(explain({ ...problem, message: problem.detail })), { code: problem.code });
}

// Calls `step` again and again while the page is seen. It returns the seconds until the next call.
// The function that this returns asks for a call now.
export function repeat(step) {
  let timer, running, wanted;
  async function now() {
    clearTimeout(timer);
    wanted = true;
    if (running) return;
    [running, wanted] = [true, false];
    let seconds = 1;
    try {
      // TensorBoard keeps the frames of its other tabs, but gives them no room.
      if (!document.hidden && document.documentElement.clientWidth) seconds = await step();
    } finally {
      running = false;
      timer = setTimeout(now, wanted ? 0 : seconds * 1000);
    }
  }
  document.addEventListener("visibilitychange", now);
  return now;
}

// A name that is not valid Unicode cannot be asked for, and must not break the list.
const encoded = (name) => encodeURIComponent(name.toWellFormed());

export function runPath(run, rest = [], query = {}) {
  const cut = run.lastIndexOf("/");
  const path = [run.slice(cut + 1), ...rest].map(encoded).join("/");
  return `runs/${path}?${new URLSearchParams({ prefix: run.slice(0, Math.max(cut, 0)), ...query })}`;
}

export const reportAddress = (report, against) => `#${new URLSearchParams(against ? { report, against } : { report })}`;

// The same address as profsync.logdir.layout.trace_link gives. `view` is what that module adds for a stretch of it.
export function traceLink(run, host, view = "") {
  const plugin = new URL(`${server.tensorboard}/data/plugin/profile/`);
  const data = `${plugin.pathname}data?${new URLSearchParams({ run, tag: "trace_viewer@", host, hosts: host })}`;
  const query = new URLSearchParams({ is_streaming: true, is_oss: true, trace_data_url: data });
  return { href: `${plugin}trace_viewer_index.html?${query}${view}`, target: "_blank", rel: "noopener" };
}

// TensorBoard does not have a spooled run, though it may have another of that name.
export function hasTrace(run, host) {
  return Boolean(server.tensorboard) && !run.spooled && host.files.some((file) => file.name.endsWith(".xplane.pb"));
}
