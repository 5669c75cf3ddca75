// The page's start: which server this is, its token, and which view the address asks for.

import { ask, repeat, server } from "./api.js";
import { $, show } from "./dom.js";
import { showReport, themeReport } from "./report.js";
import { readFilter, refreshRuns } from "./runs.js";
import { showSidecar, startSidecar } from "./sidecar.js";
import { joinTensorBoard } from "./tensorboard.js";

const isTab = location.pathname.includes("/data/plugin/profsync/");
// The list's filter, to come back to from a report, also after a reload.
let listAddress = sessionStorage.getItem("profsync-list") ?? "#";
let listScroll = 0;

function route() {
  const address = new URLSearchParams(location.hash.slice(1));
  const report = address.get("report");
  if (report && !$("#home").hidden) listScroll = scrollY;
  $("#home").hidden = Boolean(report);
  $("#report").hidden = !report;
  showReport(report, address.get("against"), listAddress);
  if (!report) {
    readFilter(address);
    refreshRuns();
  }
  scrollTo(0, report ? 0 : listScroll);
}

const refreshStatus = repeat(async () => {
  if (!$("#sign-in").hidden) return 1;
  try {
    const status = await ask("status", { seconds: 10 });
    show($("#trouble"), status.draining && "This pod is shutting down.");
    if (!isTab) server.tensorboard = status.tensorboard_url;
    if ($("main").hidden) {
      $("main").hidden = false;
      route();
    }
    if (!isTab) await showSidecar(status);
    return status.progress ? 0.5 : 2;
  } catch (error) {
    if (error.code !== "unauthorized") show($("#trouble"), `${error.message} This page keeps trying.`);
    return 2;
  }
});

function askForToken(refused) {
  if (refused !== server.token) return; // An answer to an earlier token.
  const odd = /[^ -~]/.exec(refused ?? "");
  const hint = odd ? ` It holds the character ${odd[0]}, which may have come from copying it.` : "";
  show($("#token-note"), refused && `That token was refused.${hint}`);
  show($("#trouble"));
  sessionStorage.removeItem("token");
  $("main").hidden = true;
  $("#sign-in").hidden = false;
  $("#token").select();
}

if (isTab) {
  server.name = "TensorBoard";
  server.tensorboard = location.origin + location.pathname.split("/data/plugin/profsync/")[0];
  if (frameElement) joinTensorBoard(themeReport);
  $("#masthead").hidden = Boolean(frameElement);
} else {
  Object.assign(server, { name: "The sidecar", token: sessionStorage.getItem("token"), onRefused: askForToken });
  startSidecar(refreshStatus);
  $("#token-form").onsubmit = (event) => {
    event.preventDefault();
    server.token = $("#token").value.trim();
    sessionStorage.setItem("token", server.token);
    $("#sign-in").hidden = true;
    refreshStatus();
  };
}
history.scrollRestoration = "manual";
addEventListener("hashchange", (event) => {
  if (!$("#home").hidden) listAddress = new URL(event.oldURL).hash || "#";
  sessionStorage.setItem("profsync-list", listAddress);
  if (!$("main").hidden) route();
});
refreshStatus();
