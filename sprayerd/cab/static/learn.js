// The tap page. The server stores the taps; the URL's query stores the image shown, so both survive a reload.

import { bindDisarm } from "./disarm.js";
import { $, createElement, formatSentence, setMessageText, setText } from "./dom.js";
import { describeError, sendRequest } from "./link.js";

const POLL_INTERVAL_MS = 700;
const REQUEST_TIMEOUT_MS = 20000;
const ADVISED_TAP_COUNT = 15;
const ZOOM_FACTOR = 2.5;

let state = {};
let position = Number(new URLSearchParams(location.search).get("image")) || 0;
let [brush, isAsking, isZoomed] = ["crop", false, false];
let [commandError, connectionError] = ["", ""];
let requestQueue = Promise.resolve(); // requests are sequential, so that responses arrive in order

const countTaps = (name) => state.taps.filter((tap) => tap.class === name).length;

function requestState(path, body) {
  const request = requestQueue.then(async () => {
    const { sprayer } = state; // only the state route reports it
    state = { sprayer, ...(await (await sendRequest(`api/learn/${path}`, body, REQUEST_TIMEOUT_MS)).json()) };
  });
  requestQueue = request.catch(() => {});
  return request;
}

async function pollState() {
  connectionError = await requestState("state").then(() => "", describeError);
  showState();
  setTimeout(pollState, POLL_INTERVAL_MS);
}

async function sendCommand(body, path = "command") {
  commandError = await requestState(path, body).then(() => "", describeError);
  if (!commandError && body.class && body.class !== "ground" && !state.taps.at(-1).is_detected) {
    commandError = "No plant is detected there. Undo, and tap its leaves; if it is a weed, it would be missed.";
  }
  showState();
}

function describeStatus() {
  const { sprayer, progress, images } = state;
  if (sprayer && !sprayer.is_disarmed) return "Disarm the sprayer to learn a crop.";
  if (sprayer?.captured_count != null) return `Drive along the crop. Photos: ${sprayer.captured_count}`;
  if (progress) return progress;
  if (!images) return sprayer ? "Take photos of the crop and its weeds." : "";
  const [cropCount, weedCount] = [countTaps("crop"), countTaps("weed")];
  const hint = Math.min(cropCount, weedCount) < ADVISED_TAP_COUNT ? `Tap ${ADVISED_TAP_COUNT} of each.` : "Correct any mistakes.";
  return `${cropCount} crop, ${weedCount} weed. ${isAsking ? "What is circled?" : hint}`;
}

function showState() {
  const { sprayer, images, result, suggestion } = state;
  isAsking &&= Boolean(suggestion);
  setText($("status"), describeStatus());
  setMessageText($("message"), connectionError || commandError || (state.error ? formatSentence(state.error) : ""));
  $("message").hidden = !$("message").textContent;
  if (sprayer && $("cab").hidden) bindDisarm();
  $("cab").hidden = $("disarm").hidden = !sprayer;
  $("capture-controls").hidden = !sprayer?.is_disarmed;
  const isCapturing = sprayer?.captured_count != null;
  setText($("analyse"), isCapturing ? "Done" : "Open the last photos");
  $("analyse").hidden = Boolean(images || state.progress || !(isCapturing || sprayer?.has_images));
  $("capture").hidden = isCapturing;
  $("result").hidden = !result;
  if (result) {
    $("result").dataset.verdict = result.verdict;
    setText($("estimate"), result.text);
    setText($("model"), `Saved as ${result.model}. To use it, ${sprayer ? "choose it under Set-up, Model" : "set detector.model to that path and restart sprayerd"}.`);
  }
  $("editor").hidden = !images;
  if (images) showEditor();
  else $("photo").key = $("overlay").key = null;
}

function showEditor() {
  const { images, taps, suggestion } = state;
  position = isAsking ? suggestion.image : Math.max(0, Math.min(Math.trunc(position), images.length - 1));
  if ($("photo").key !== `${position}`) history.replaceState(null, "", `?image=${position}${location.hash}`);
  setText($("image-name"), `${position + 1}/${images.length}: ${images[position]}`);
  loadImage($("photo"), "image", `${position}`);
  loadImage($("overlay"), "overlay", `${position}/${state.revision}`);
  const markers = taps.filter((tap) => tap.image === position).map((tap) => createMarker(tap, tap.class));
  $("markers").replaceChildren(...markers, ...(isAsking ? [createMarker(suggestion, "suggestion")] : []));
  $("canvas").style.setProperty("--zoom", isZoomed || isAsking ? ZOOM_FACTOR : 1);
  $("canvas").style.visibility = isImageCurrent($("photo")) ? "" : "hidden";
  $("overlay").hidden = !isImageCurrent($("overlay"));
  [$("brushes").hidden, $("answers").hidden] = [isAsking, !isAsking];
  for (const button of $("editor").querySelectorAll("button")) button.disabled = Boolean(state.progress);
  $("undo").disabled ||= !state.can_undo;
  $("ask").disabled ||= !suggestion;
  $("save").disabled ||= !(countTaps("crop") && countTaps("weed"));
  for (const button of $("brushes").children) button.ariaPressed = button.dataset.brush === brush;
  [$("ask").ariaPressed, $("zoom").ariaPressed] = [isAsking, isZoomed];
  const centreKey = isAsking && isImageCurrent($("photo")) && JSON.stringify(suggestion);
  if (centreKey && centreKey !== $("viewport").centreKey) $("markers").lastChild.scrollIntoView({ block: "center", inline: "center" });
  $("viewport").centreKey = centreKey;
}

const isImageCurrent = (image) => image.position === position;

function createMarker({ x, y }, className) {
  const marker = createElement("i", className);
  Object.assign(marker.style, { left: `${100 * x}%`, top: `${100 * y}%` });
  return marker;
}

// Fetched by script, since an img element cannot send the token.
async function loadImage(image, kind, key) {
  if (image.key === key) return;
  image.key = key;
  const requestedPosition = position;
  try {
    const blob = await (await sendRequest(`api/learn/${kind}/${position}`, undefined, REQUEST_TIMEOUT_MS)).blob();
    if (image.key !== key) return;
    URL.revokeObjectURL(image.src);
    image.src = URL.createObjectURL(blob);
    await image.decode();
    image.position = requestedPosition;
    if (kind === "image") $("canvas").style.setProperty("--aspect", image.naturalWidth / image.naturalHeight);
    showState();
  } catch {
    if (image.key === key) image.key = null; // the next poll retries
  }
}

function stepImage(step) {
  [isAsking, position] = [false, (position + step + state.images.length) % state.images.length];
}

const clickHandlers = {
  previous: () => stepImage(-1),
  next: () => stepImage(1),
  zoom: () => (isZoomed = !isZoomed),
  ask: () => (isAsking = !isAsking),
  ...Object.fromEntries(["undo", "skip", "rows", "save"].map((action) => [action, () => sendCommand({ action })])),
  capture: () => sendCommand({}, "capture"),
  analyse: () => sendCommand({}, "analyse"),
};

for (const button of document.querySelectorAll("button")) {
  button.addEventListener("click", () => {
    const { answer } = button.dataset;
    brush = button.dataset.brush ?? brush;
    if (answer) sendCommand({ action: "tap", ...state.suggestion, class: answer });
    clickHandlers[button.id]?.();
    showState();
  });
}

$("photo").addEventListener("click", ({ clientX, clientY }) => {
  if (isAsking) return;
  const { left, top, width, height } = $("photo").getBoundingClientRect();
  const [x, y] = [(clientX - left) / width, (clientY - top) / height].map((value) => Math.min(1, Math.max(0, value)));
  sendCommand({ action: "tap", image: position, x, y, class: brush || null });
});

pollState();
