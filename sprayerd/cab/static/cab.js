// Polls the sprayer's state, and binds the controls that every screen has.

import { cancelHolds, setDisabledReason, showMessage } from "./controls.js";
import { bindDisarm, isDisarmOverdue, isDisarmPending } from "./disarm.js";
import { $, formatSentence, setText } from "./dom.js";
import { HttpError, requestJson } from "./link.js";
import { showCurrentScreen } from "./screens.js";
import { isExpectedToSpray, showConnectionLost, showHeader } from "./show.js";
import { playAlerts } from "./sound.js";
import { addViewListener, applyView, bindHoldCommand, CONNECTION_TIMEOUT_MS, lastResponseMs, view } from "./sprayer.js";
import "./boom_screen.js";
import "./job_screens.js";
import "./map_screen.js";
import "./spray_screen.js";
import "./tank_screen.js";

const POLL_INTERVAL_MS = 100;

let pendingRequestMs = null; // start time of the pending poll
let lastError = null;

function updateArmButton() {
  const isArmed = !view?.sections.some((section) => section.state === "disarmed");
  setDisabledReason(
    $("arm"),
    (["lost", "connecting"].includes(document.body.dataset.state) && "There is no connection to the sprayer.") ||
      (isDisarmPending() && "Disarm is not confirmed yet.") ||
      (isArmed && "It is already armed."),
  );
}

function listAlerts() {
  const faultAlerts = view.faults.map((fault) => ({
    key: [fault.code, fault.number, fault.sections].join(),
    severity: fault.severity,
    repeats: fault.severity !== "notice" && isExpectedToSpray(view),
  }));
  return isDisarmOverdue() ? [{ key: "lost", severity: "lost", repeats: true }, ...faultAlerts] : faultAlerts;
}

function checkConnection() {
  const elapsedMs = performance.now() - lastResponseMs;
  // Browsers throttle timers in background tabs, so a late poll alone is not a connection failure.
  const isOverdue = pendingRequestMs !== null && performance.now() - pendingRequestMs > CONNECTION_TIMEOUT_MS / 2;
  if (elapsedMs < CONNECTION_TIMEOUT_MS || !(lastError || isOverdue)) {
    if (view && isDisarmOverdue()) playAlerts(listAlerts());
    return;
  }
  if ([401, 403].includes(lastError?.status)) {
    showConnectionLost("This device may not use the sprayer", formatSentence(lastError.message), "no access");
  } else {
    const reason = lastError instanceof HttpError ? formatSentence(lastError.message) : "Check the sprayer's power and the Wi-Fi.";
    const title = view?.state === "disarmed" ? "The sprayer does not answer" : "It may still be spraying";
    showConnectionLost(title, `No response for ${Math.floor(elapsedMs / 1000)} s. ${reason} To be sure that it stops, cut the valves' power.`);
  }
  updateArmButton();
  playAlerts([{ key: "lost", severity: "lost", repeats: view !== null }]);
}

async function pollState() {
  pendingRequestMs = performance.now();
  const latestView = await requestJson("api/state").catch((error) => {
    lastError = error;
    if (error.body?.is_in_setup) location.replace("setup");
  });
  pendingRequestMs = null;
  setTimeout(pollState, POLL_INTERVAL_MS);
  if (latestView) applyView(latestView);
}

function showTheme() {
  setText($("theme"), document.documentElement.dataset.theme === "night" ? "Day theme" : "Night theme");
}

addViewListener(() => {
  lastError = null;
  showHeader(view);
  updateArmButton();
  playAlerts(listAlerts());
});
bindHoldCommand($("arm"), () => ({ action: "arm" }));
bindDisarm({
  onPressed() {
    cancelHolds();
    showMessage("");
    updateArmButton();
  },
  onConfirmed: (latestView) => latestView.sections && applyView(latestView), // set-up confirms with no view
});
$("theme").addEventListener("click", () => {
  const { dataset } = document.documentElement;
  localStorage.setItem("theme", (dataset.theme = dataset.theme === "night" ? "day" : "night"));
  showTheme();
});
for (const id of ["learn", "setup"]) $(id).addEventListener("click", () => location.assign(id));
// The Wake Lock API is available only over HTTPS and on localhost.
addEventListener("pointerup", () => navigator.wakeLock?.request().catch(() => {}));

showTheme();
showCurrentScreen();
updateArmButton();
setInterval(checkConnection, POLL_INTERVAL_MS);
pollState();
