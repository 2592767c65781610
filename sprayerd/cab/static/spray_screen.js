// The main screen: cameras, nozzle bar, readouts and spray settings.

import { showCameras } from "./cameras.js";
import { setDisabledReason } from "./controls.js";
import { $, createElement, formatNumber, formatSentence, formatThreeDigits, resizeChildren, setText } from "./dom.js";
import { registerScreen } from "./screens.js";
import { bindHoldCommand, sendCommand } from "./sprayer.js";

const LIMIT_FRACTION = 0.8; // position of the top safe speed on its bar, as in cab.css
const PLACEHOLDER_NOZZLE_COUNT = 8; // width of a section that has never reported
const MIN_SHOWN_M2 = 0.5;
const SENSITIVITY_LEVELS = [1, 2, 3, 4, 5, 6, 7, 8, 9];
const MIN_WEED_STEPS_MM = [0, 10, 15, 20, 30, 40, 50, 75, 100, 150, 200, 300];

const setBarFraction = (bar, fraction) => bar.style.setProperty("--fraction", Math.min(1, Math.max(0, fraction || 0)));

function showReadouts(view) {
  const top = view.top_speed_kmh;
  const isOverTopSpeed = top !== null && view.speed_kmh > top;
  setText($("speed"), formatNumber(view.speed_kmh, 1));
  const roundedTopKmh = top < 10 ? Math.floor(top * 2) / 2 : Math.floor(top);
  setText($("top-speed"), top === null ? "" : `${isOverTopSpeed ? "Slow down to" : "top safe speed"} ${roundedTopKmh}`);
  $("speedometer").classList.toggle("over", isOverTopSpeed);
  setBarFraction($("speed-bar"), top && (LIMIT_FRACTION * view.speed_kmh) / top);
  setText($("hectares"), view.covered_ha < 0.1 ? formatNumber(view.covered_ha, 3) : formatThreeDigits(view.covered_ha));
  setText($("covered"), view.missed_m2 >= MIN_SHOWN_M2 ? `${formatNumber(view.missed_m2, 0)} m² missed` : "covered");
  const missed = view.missed.filter((row) => row.area_m2 >= MIN_SHOWN_M2).map((row) => `${formatNumber(row.area_m2, 0)} m² ${row.text}`);
  if (view.unmeasured_s >= 1) missed.push(`${formatNumber(view.unmeasured_s, 0)} s of unknown distance`);
  setText($("missed"), missed.length ? `Missed: ${missed.join(", ")}` : "");
  setText($("boom-height"), formatNumber(view.boom_height_m, 2));
  setText($("saved"), formatNumber(view.saved_pct, 0));
  setText($("litres"), formatThreeDigits(view.commanded_l));
  setText($("litres-note"), view.is_metered ? "measured" : "commanded");
  setText($("tank"), formatNumber(view.tank_left_l, view.tank_left_l < 99.95 ? 1 : 0));
  setText($("tank-note"), !view.tank_l ? "no tank set" : view.tank_left_l === null ? "level unknown" : "tank left");
  setBarFraction($("tank-bar"), view.tank_left_l / view.tank_l);
}

// Each button sends an absolute value, so a repeated request is idempotent. `value` is null if the sections disagree.
export function showStepper(id, setting, steps, value, defaultValue, disabledReason = "") {
  setText($(id), value === null ? "–" : String(Math.round(value)));
  const neighbours = { down: steps.findLast((step) => step < value), up: steps.find((step) => step > value) };
  for (const [direction, neighbour] of Object.entries(neighbours)) {
    const button = $(`${id}-${direction}`);
    button.onclick = () => sendCommand({ action: "set", [setting]: value === null ? defaultValue : neighbour });
    const isAtLimit = value !== null && neighbour === undefined;
    setDisabledReason(button, disabledReason || (isAtLimit && `That is the ${direction === "up" ? "highest" : "lowest"} setting.`));
  }
}

function showSettings(view) {
  for (const button of document.querySelectorAll("[data-mode]")) {
    button.setAttribute("aria-pressed", button.dataset.mode === view.mode);
  }
  showStepper("sensitivity", "sensitivity", SENSITIVITY_LEVELS, view.sensitivity_level, 5);
  showStepper("min-weed", "min_weed_mm", MIN_WEED_STEPS_MM, view.min_weed_mm, 0);
  const broadcastReason = !view.may_broadcast && "Broadcast would kill the crop or turf: the product is not selective.";
  setDisabledReason(document.querySelector("[data-mode=broadcast]"), broadcastReason);
  setDisabledReason(document.querySelector("[data-mode=dual]"), view.dual_refusal && formatSentence(view.dual_refusal));
}

function showNozzles(sections) {
  const boxes = resizeChildren($("sections"), sections.length, () =>
    createElement("div", "section", createElement("div", "nozzles"), createElement("p")),
  );
  sections.forEach((section, index) => {
    const [bar, label] = boxes[index].children;
    boxes[index].dataset.state = section.state;
    boxes[index].style.setProperty("--nozzles", section.nozzles.length || PLACEHOLDER_NOZZLE_COUNT);
    setText(label, section.name && `${section.name}: ${section.state}`);
    resizeChildren(bar, section.nozzles.length, () => createElement("i")).forEach((nozzle, nozzleIndex) => {
      if (nozzle.dataset.mark !== section.nozzles[nozzleIndex]) nozzle.dataset.mark = section.nozzles[nozzleIndex];
    });
  });
}

for (const button of document.querySelectorAll("[data-mode]")) {
  const command = { action: "set", mode: button.dataset.mode };
  if ("hold" in button.dataset) bindHoldCommand(button, () => command);
  else button.addEventListener("click", () => sendCommand(command));
}

registerScreen("spray", {
  onView(view) {
    showReadouts(view);
    showSettings(view);
    showNozzles(view.sections);
    if (!document.hidden) showCameras(view.sections);
  },
});
