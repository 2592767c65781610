// The boom: rates, overlap shut-off, section and nozzle switches, and priming.

import { setDisabledReason } from "./controls.js";
import { $, createButton, createElement, formatSentence, renderIfChanged, setText } from "./dom.js";
import { registerScreen } from "./screens.js";
import { showStepper } from "./spray_screen.js";
import { bindHoldCommand, sendCommand, view } from "./sprayer.js";

function showRateStepper(id, setting, value, range, refusal) {
  const [min, max] = range ? [Math.ceil(range[0]), Math.floor(range[1])] : [0, 0];
  const step = max - min > 60 ? 10 : 5;
  const multiples = Array.from({ length: Math.ceil(max / step) }, (_, index) => index * step).filter((rate) => rate > min);
  showStepper(id, setting, [min, ...multiples, max], value, min, !range && formatSentence(refusal));
}

// Each section is a group of nozzles. The boom of one computer is two halves.
function listNozzleGroups(sections) {
  const groups = sections.map(({ name, nozzles }, index) => ({ name, section: index + 1, numbers: Array.from(nozzles, (_, nozzle) => nozzle + 1) }));
  if (groups.length > 1) return groups;
  const { numbers } = groups[0];
  const middle = Math.ceil(numbers.length / 2);
  const halves = [{ name: "Left half", numbers: numbers.slice(0, middle) }, { name: "Right half", numbers: numbers.slice(middle) }];
  return halves.filter((half) => half.numbers.length).map((half) => ({ ...half, section: 1 }));
}

const isSwitchedOff = ({ section, nozzles }) => nozzles.every((number) => view.sections[section - 1].off_nozzles?.includes(number));

function createSwitch(className, label, section, nozzles) {
  const toggleSwitch = () => sendCommand({ action: isSwitchedOff({ section, nozzles }) ? "switch_on" : "switch_off", section, nozzles });
  return Object.assign(createButton(`switch ${className}`, toggleSwitch, createElement("span", "", label)), { section, nozzles });
}

function createGroup({ name, section, numbers }) {
  const nozzleSwitches = numbers.map((number) => createSwitch("nozzle-switch", number, section, [number]));
  return createElement("div", "nozzle-group", createElement("h3", "", `Nozzles: ${name}`), ...nozzleSwitches);
}

registerScreen("boom", {
  onView() {
    showRateStepper("rate", "rate_l_ha", view.rate_l_ha, view.rate_range_l_ha, view.rate_refusal);
    showRateStepper("blanket", "blanket_l_ha", view.blanket_l_ha, view.blanket_range_l_ha, view.dual_refusal);
    $("overlap").ariaPressed = view.overlap_shutoff;
    setText($("overlap"), `Overlap shut-off: ${view.overlap_shutoff ? "on" : "off"}`);
    const groups = listNozzleGroups(view.sections);
    renderIfChanged($("section-switches"), groups, () => groups.map(({ name, section, numbers }) => createSwitch("section-switch", name, section, numbers)));
    renderIfChanged($("nozzle-switches"), groups, () => groups.map(createGroup));
    for (const button of $("boom-screen").querySelectorAll(".switch")) {
      const section = view.sections[button.section - 1];
      button.dataset.position = isSwitchedOff(button) ? "off" : "on";
      if (button.matches(".nozzle-switch")) button.dataset.mark = section.nozzles[button.nozzles[0] - 1];
      setDisabledReason(button, section.state === "lost" && "This section does not answer.");
    }
    const primeReason = { disarmed: "Stand still and arm the sprayer first.", priming: "Valves are open already. Disarm stops them." }[view.state];
    for (const button of document.querySelectorAll("[data-prime-s]")) setDisabledReason(button, primeReason);
  },
});

$("overlap").addEventListener("click", () => sendCommand({ action: "set", overlap_shutoff: !view.overlap_shutoff }));
for (const button of document.querySelectorAll("[data-prime-s]")) {
  bindHoldCommand(button, () => ({ action: "prime", seconds: Number(button.dataset.primeS) }));
}
