// The set-up page. It shows the prompts of a task, and sends the answers.

import { bindHold, cancelHolds, reportErrors, setDisabledReason, showMessage } from "./controls.js";
import { bindDisarm } from "./disarm.js";
import { $, createButton, createElement, formatCodeSpans, formatSentence, renderIfChanged, setMessageText, setText } from "./dom.js";
import { describeError, downloadFile, HttpError, loadImage, requestJson } from "./link.js";

const POLL_INTERVAL_MS = 200;
const REQUEST_TIMEOUT_MS = 10000;

let state = null; // null while there is no response
let transition = ""; // "starting" or "finishing" while the daemon stops or starts
let isTaskOpen = false;
let connectionError = "";
let shownImageId = null;
let requestQueue = Promise.resolve(); // requests are sequential, so that responses arrive in order

function requestState(path, body) {
  const request = requestQueue.then(() => requestJson(path, body, REQUEST_TIMEOUT_MS));
  requestQueue = request.catch(() => {});
  return request;
}

const sendCommand = (command) =>
  reportErrors(async () => {
    showMessage("");
    state = await requestState("api/setup/command", command);
    showState();
    return true;
  });

async function pollState() {
  try {
    [state, connectionError] = [await requestState("api/setup"), ""];
  } catch (error) {
    [state, connectionError] = [null, error instanceof HttpError ? describeError(error) : "No connection"];
  }
  if (transition === "finishing" && state && !state.is_active) return location.assign("./");
  if (transition === "starting" && state?.is_active) transition = "";
  showState();
  setTimeout(pollState, POLL_INTERVAL_MS);
}

function showState() {
  const task = state?.task;
  isTaskOpen = Boolean(task && (task.is_running || isTaskOpen) && (task.is_running || task.error || task.messages.length));
  const screen = transition || !state ? "" : !state.is_active ? "intro" : isTaskOpen ? "task" : "menu";
  const transitionText = { starting: "Stopping the sprayer…", finishing: "Restarting the sprayer…" }[transition];
  document.body.dataset.state = state?.is_active ? "set-up" : "";
  for (const section of document.querySelectorAll("[data-screen]")) section.hidden = section.id !== screen;
  setText($("job"), transitionText || connectionError || { intro: "Not started", menu: "The sprayer is stopped", task: task?.title }[screen]);
  setText($("back"), screen === "menu" ? "Finish" : screen === "task" && task.is_running ? "Stop" : "Back");
  setDisabledReason($("start"), !state?.is_disarmed && "Disarm the sprayer to start set-up.");
  if (screen === "menu") {
    renderIfChanged($("tasks"), state.tasks, (tasks) => tasks.map(([name, title]) => createButton("", () => sendCommand({ action: "run", task: name }), title)));
  }
  if (screen === "task") showTask(task);
}

function showTask({ is_running, messages, error, prompt, image }) {
  renderIfChanged($("messages"), messages, (texts) => texts.map((text) => createElement("p", "", ...formatCodeSpans(text))));
  setMessageText($("error"), error && formatSentence(error));
  setMessageText($("question"), prompt?.text ?? (is_running ? "Working…" : ""));
  renderIfChanged($("choices"), prompt, () => (prompt?.choices ?? []).map(([label, answer]) => createChoice(prompt.id, label, answer)));
  $("answer-form").hidden = !prompt || prompt.choices.length > 0;
  const mentionedSheets = state.sheets.filter((name) => messages.some((text) => text.includes(name)));
  renderIfChanged($("sheets"), mentionedSheets, (names) => names.map(createDownloadButton));
  $("figure").hidden = !image;
  if (!image || image.id === shownImageId || $("image").isLoading) return;
  shownImageId = image.id;
  renderIfChanged($("captions"), image.captions, (captions) => captions.map(([level, text]) => createElement("p", level, text)));
  $("image").isLoading = true;
  loadImage($("image"), "api/setup/image", REQUEST_TIMEOUT_MS)
    .catch(() => (shownImageId = null)) // the next poll retries
    .finally(() => ($("image").isLoading = false));
}

const createDownloadButton = (name) =>
  createButton("", () => reportErrors(() => downloadFile(`api/setup/sheets/${name}`, REQUEST_TIMEOUT_MS)), `Download ${name}`);

const createChoice = (prompt_id, label, answer) =>
  createButton(label.length > 2 ? "word" : "", () => sendCommand({ action: "answer", prompt_id, answer }), label);

$("answer-form").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (await sendCommand({ action: "answer", prompt_id: state.task.prompt.id, answer: event.target.elements.answer.value })) event.target.reset();
});

$("back").addEventListener("click", async () => {
  if (!state?.is_active) return location.assign("./");
  const action = isTaskOpen ? "stop" : "finish";
  if (!(await sendCommand({ action }))) return;
  [isTaskOpen, transition] = [false, action === "finish" ? "finishing" : ""];
  showState();
});

bindHold($("start"), () => () =>
  reportErrors(async () => {
    await requestJson("api/setup/start", {}, REQUEST_TIMEOUT_MS);
    transition = "starting";
  }),
);
bindDisarm({ onPressed: cancelHolds });
pollState();
