// The tank: its level, refills, and how much to mix.

import { setDisabledReason, showMessage } from "./controls.js";
import { $, formatNumber, formatSentence, renderIfChanged, setText } from "./dom.js";
import { bindClick, bindSubmit, createFacts, formatArea, formatQuantity, requestSlowJson } from "./forms.js";
import { describeError } from "./link.js";
import { registerScreen } from "./screens.js";
import { bindHoldCommand, sendCommand, view } from "./sprayer.js";

const UNDO_TIMEOUT_MS = 50000; // the diary replaces a refill within 60 s
const MIX_POLL_INTERVAL_MS = 2000;
const BASIS_TEXTS = { entered: "as entered", broadcast: "broadcast", job: "in this job so far", scouting: "on the scouting drive" };

let undo = null; // the level and the commanded litres before the last refill
let mixQuery = "";
let nextMixPollMs = 0;

const recordLevel = () => ({ levelL: view.tank_left_l, commandedL: view.commanded_l, expiryMs: performance.now() + UNDO_TIMEOUT_MS });

function confirmRefill(previous) {
  undo = previous.levelL === null ? null : previous;
  showMessage(`The tank holds ${formatQuantity(view.tank_left_l, "L")}.`, { isSuccess: true });
}

const listMixFacts = (mix) => [
  ["Mix next", formatQuantity(mix.load_l, "L")],
  ["Product in it", formatQuantity(mix.product_in_load, mix.product_unit)],
  ["The tank has left", formatArea(mix.tank_left_ha)],
  ["Still to cover", formatArea(mix.area_ha)],
  ["Share sprayed", mix.sprayed_pct !== null && `${formatQuantity(mix.sprayed_pct, "%")} ${BASIS_TEXTS[mix.basis]}`],
  ["Mix in all, with reserve", formatQuantity(mix.mix_l, "L") + (mix.tank_count > 1 ? ` in ${mix.tank_count} loads` : "")],
  ["Scouted", mix.scouted_ha > 0 && formatArea(mix.scouted_ha)],
];

async function showMix() {
  nextMixPollMs = Infinity;
  const mix = await requestSlowJson(`api/tank-mix?${mixQuery}`).catch((error) => setText($("mix-note"), describeError(error)));
  nextMixPollMs = performance.now() + MIX_POLL_INTERVAL_MS;
  renderIfChanged($("mix-facts"), mix ? listMixFacts(mix) : [], createFacts);
  if (mix) setText($("mix-note"), mix.missing.map(formatSentence).join(" "));
}

registerScreen("tank", {
  onView({ tank_l, tank_left_l, jobs_enabled }) {
    const level = tank_left_l === null ? "level unknown" : `${formatNumber(tank_left_l, 1)} of ${tank_l} L`;
    setText($("tank-level"), `Tank: ${tank_l ? level : "none is set"}`);
    for (const id of ["refill", "set-level"]) setDisabledReason($(id), !tank_l && "Set `job.tank_l` in the configuration to count the tank.");
    $("undo-refill").hidden = !(performance.now() < undo?.expiryMs);
    $("mix").hidden = !jobs_enabled;
    if (jobs_enabled && performance.now() >= nextMixPollMs) showMix();
  },
});

let levelBeforeHold = null;
const buildRefillCommand = () => {
  levelBeforeHold = recordLevel();
  return { action: "refill" };
};
bindHoldCommand($("refill"), buildRefillCommand, () => confirmRefill(levelBeforeHold));

bindSubmit($("level-form"), async ({ litres }) => {
  const previous = recordLevel();
  if (await sendCommand({ action: "refill", litres })) confirmRefill(previous);
});

bindClick($("undo-refill"), async () => {
  const litres = Math.max(0, undo.levelL - (view.commanded_l - undo.commandedL));
  if (await sendCommand({ action: "refill", litres })) undo = null;
});

bindSubmit($("mix-form"), (values) => {
  mixQuery = new URLSearchParams(Object.entries(values).filter(([, value]) => value !== null));
  return showMix();
});

bindClick($("scout"), async () => {
  await requestSlowJson("api/tank-mix/scout", {});
  showMessage("Now drive through the field, disarmed.", { isSuccess: true });
});
