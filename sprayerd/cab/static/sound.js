// Audible alerts. Browsers allow audio only after a user gesture.

import { $, setText } from "./dom.js";

const REPEAT_MS = 1500;
const BEEP_S = 0.14;
// Pitched to be audible over engine noise.
const TONES_HZ = { lost: [2200, 1500, 2200, 1500], stop: [2200, 2200, 2200], alarm: [1800], notice: [1200] };

let audio = null;
let activeKeys = new Set();
let silencedKeys = new Set();
let repeatingAlerts = [];
let lastBeepMs = -Infinity;

for (const eventType of ["pointerup", "keyup"]) {
  addEventListener(eventType, () => (audio ??= new AudioContext()).resume());
}

$("sound").addEventListener("click", () => {
  if ($("sound").dataset.soundAction === "silence") silencedKeys = new Set(activeKeys);
  else playTones(TONES_HZ.notice);
});

// `alerts` are {key, severity, repeats}, by descending severity. A silenced alert stays muted until it clears.
export function playAlerts(alerts) {
  const newAlerts = alerts.filter((alert) => !activeKeys.has(alert.key));
  activeKeys = new Set(alerts.map((alert) => alert.key));
  silencedKeys = new Set([...silencedKeys].filter((key) => activeKeys.has(key)));
  repeatingAlerts = alerts.filter((alert) => alert.repeats && !silencedKeys.has(alert.key));
  const nextAlert = newAlerts[0] ?? (performance.now() - lastBeepMs > REPEAT_MS && repeatingAlerts[0]);
  if (nextAlert) playTones(TONES_HZ[nextAlert.severity]);

  const soundAction = audio?.state !== "running" ? "start" : repeatingAlerts.length ? "silence" : "test";
  $("sound").dataset.soundAction = soundAction;
  $("sound").classList.toggle("highlighted", soundAction !== "test");
  setText($("sound"), { start: "Tap for sound", silence: "Silence", test: silencedKeys.size ? "Silenced" : "Sound is on" }[soundAction]);
}

function playTones(tonesHz) {
  if (audio?.state !== "running") return;
  lastBeepMs = performance.now();
  tonesHz.forEach((frequency, index) => {
    const tone = new OscillatorNode(audio, { type: "square", frequency });
    const startS = audio.currentTime + 1.5 * BEEP_S * index;
    tone.connect(new GainNode(audio, { gain: 0.4 })).connect(audio.destination);
    tone.start(startS);
    tone.stop(startS + BEEP_S);
  });
}
