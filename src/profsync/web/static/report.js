// One report, or a comparison. The server makes it as a page with no script, and this gives its links their addresses.

import { ask, hasTrace, reportAddress, runPath, traceLink } from "./api.js";
import { $, button, element, save, show } from "./dom.js";

let current = null;

// With no run, it closes the report.
export async function showReport(run, against, listAddress) {
  const mine = (current = {});
  document.title = run ? `${run}${against ? ` against ${against}` : ""}: profsync` : "profsync";
  if (!run) return $("#report").replaceChildren();

  const path = (format) => runPath(run, ["report"], { format, ...(against && { against }) });
  const tools = element("span", { className: "buttons" });
  const note = element("p", { role: "status" }, `Analysing ${run}${against ? ` and ${against}` : ""}…`);
  const complain = (error, ...more) => show(note, element("span", { className: "bad" }, error.message), ...more);
  $("#report").replaceChildren(element("div", { className: "heading" }, element("a", { href: listAddress }, "← All runs"), tools), note);
  try {
    const asked = [ask(path("html"), { as: "text", seconds: 0 }), ask(runPath(run)), against && ask(runPath(against))];
    const [text, info, base] = await Promise.all(asked);
    if (current !== mine) return;
    const page = withTraceLinks(text, { run: info, base });
    const name = [run, against].filter(Boolean).join("-against-").replaceAll("/", "_");
    const saveJson = () => ask(path("json"), { as: "blob", seconds: 0 }).then((blob) => save(blob, `${name}.json`), complain);
    show(note);
    tools.append(...[
      against && element("a", { className: "button", href: reportAddress(against, run) }, "Swap"),
      button("Share", () => share(note)),
      button("Save", () => save(new Blob([source(page)], { type: "text/html" }), `${name}.html`)),
      button("Save JSON", saveJson),
    ].filter(Boolean));
    $("#report").append(frameOf(page.cloneNode(true)));
  } catch (error) {
    complain(error, " ", button("Try again", () => showReport(run, against, listAddress), "link"));
  }
}

const source = (page) => `<!doctype html>\n${page.documentElement.outerHTML}`;

// Only the browser knows by which address TensorBoard is reached.
function withTraceLinks(text, sides) {
  const page = new DOMParser().parseFromString(text, "text/html");
  for (const link of page.querySelectorAll("a[data-host]")) {
    const { side, host, view } = link.dataset;
    const run = sides[side];
    if (!run.hosts.some((each) => each.host === host && hasTrace(run, each))) continue;
    for (const [name, value] of Object.entries(traceLink(run.run, host, view))) link.setAttribute(name, value);
  }
  return page;
}

// The frame runs no script, and is as tall as the report, so that there is one scroll bar.
function frameOf(page) {
  // In such a frame, a bare fragment would be taken to mean this page's address.
  for (const link of page.querySelectorAll('a[href^="#"]')) link.href = `about:srcdoc${link.getAttribute("href")}`;
  const sandbox = "allow-same-origin allow-popups allow-popups-to-escape-sandbox";
  const frame = element("iframe", { title: "Report", sandbox, srcdoc: source(page) });
  frame.onload = () => {
    themeReport();
    const root = frame.contentDocument.documentElement;
    new ResizeObserver(() => (frame.style.height = `${Math.ceil(root.getBoundingClientRect().height) + 1}px`)).observe(root);
  };
  return frame;
}

// A report follows the system's theme, unless this page has been given another.
export function themeReport() {
  const [theme, page] = [document.documentElement.style.colorScheme, $("#report iframe")?.contentDocument];
  if (!theme || !page?.styleSheets.length) return;
  page.documentElement.style.colorScheme = theme;
  page.darkRule ??= [...page.styleSheets[0].cssRules].find((rule) => rule.conditionText?.includes("dark"));
  page.darkRule.media.mediaText = theme === "dark" ? "all" : "not all";
}

// Over plain HTTP there is no clipboard.
async function share(note) {
  const copied = await navigator.clipboard?.writeText(location.href).then(() => true, () => false);
  const link = element("a", { href: location.href, target: "_blank" }, location.href);
  show(note, copied ? "Copied: " : "This report's address: ", link);
}
