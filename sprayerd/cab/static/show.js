// Renders the header and the faults, which every screen shows.

import { setDisabledReason } from "./controls.js";
import { $, createElement, formatCodeSpans, formatSentence, setMessageText, setText } from "./dom.js";

const SECTION_LIST_FAULTS = ["section_lost", "section_disarmed"]; // their detail lists section names
const UNINTENDED_DISARM_FAULTS = ["restarted", "switch_left_on", "boom_lapsed"]; // the driver may not have noticed

let renderedFaultsJson = "";

export const isExpectedToSpray = (view) =>
  view.state !== "disarmed" || view.faults.some((fault) => UNINTENDED_DISARM_FAULTS.includes(fault.code));

export function showHeader(view) {
  const maxSeverity = isExpectedToSpray(view) ? view.faults[0]?.severity : null;
  const faultState = { stop: "fault", alarm: "alarm" }[maxSeverity];
  document.body.dataset.state = faultState ?? view.state;
  // An offline section may still be spraying on its wired master switch.
  const areAllOnline = view.sections.every((section) => section.state !== "lost");
  document.body.classList.toggle("disarmed", view.state === "disarmed");
  const suffix = { armed: faultState && `: ${faultState}`, disarmed: !areAllOnline && " here" }[view.state];
  setText($("state"), view.state + (suffix || ""));
  setText($("job"), (view.job_state === "paused" ? "Paused: " : "") + view.job);
  setText($("top-fault"), faultState ? view.faults[0].text : "");
  setDisabledReason($("learn"), view.state !== "disarmed" && "Disarm the sprayer to learn a crop.");
  for (const tab of document.querySelectorAll("nav :is([data-open=map], [data-open=jobs])")) {
    setDisabledReason(tab, !view.jobs_enabled && "The demo stores no jobs and has no map.");
  }
  showFaults(view.faults);
}

export function showConnectionLost(title, reason, headline = "no connection") {
  document.body.dataset.state = "lost";
  setText($("state"), headline);
  setText($("lost-title"), title);
  setMessageText($("lost-reason"), reason);
}

function showFaults(faults) {
  if (JSON.stringify(faults) === renderedFaultsJson) return;
  renderedFaultsJson = JSON.stringify(faults);
  if (faults.length > $("faults").children.length) for (const id of ["spray", "faults"]) $(id).scrollTo(0, 0);
  $("faults").replaceChildren(
    ...faults.map((fault) => {
      const [sections, detail] = SECTION_LIST_FAULTS.includes(fault.code) ? [[fault.detail], ""] : [fault.sections, fault.detail];
      const location = [...sections, ...(fault.number ? [`number ${fault.number}`] : [])].join(", ");
      const title = createElement("strong", "", fault.text + (location && ` (${location})`));
      const effect = fault.severity === "stop" ? formatSentence(fault.effect) : "";
      const remedy = formatCodeSpans(`${effect} ${fault.remedy}`);
      const row = createElement("li", fault.severity, title, ...remedy, createElement("small", "", ...formatCodeSpans(detail)));
      row.dataset.code = fault.code;
      return row;
    }),
  );
}
