// Buttons that act after a long press, buttons that are disabled for a reason, and the message bar.

import { $, setMessageText } from "./dom.js";
import { describeError } from "./link.js";

const HOLD_MS = 600; // as in cab.css. A bump in the cab must not start the spray
const HOLD_TOLERANCE_PX = 32; // outside the button, since a finger drifts in a moving cab
const MESSAGE_MS = 4000;
const MESSAGE_MS_PER_CHARACTER = 50;

let messageTimer = 0;
const holdCancellers = new Set();

export function showMessage(text, { isSuccess = false } = {}) {
  setMessageText($("message"), text);
  $("message").hidden = !text;
  $("message").classList.toggle("success", isSuccess);
  clearTimeout(messageTimer);
  messageTimer = setTimeout(() => ($("message").hidden = true), Math.max(MESSAGE_MS, MESSAGE_MS_PER_CHARACTER * text.length));
}

// Returns the result of `task`, or shows its error and returns undefined.
export async function reportErrors(task) {
  try {
    return await task();
  } catch (error) {
    showMessage(describeError(error));
    if (error instanceof ReferenceError || (error instanceof TypeError && !/fetch|load/i.test(error.message))) throw error;
  }
}

// A falsy `reason` enables the button. The `disabled` attribute would suppress the touch that shows the reason.
export function setDisabledReason(button, reason) {
  if (button.title === (reason || "")) return;
  button.title = reason || "";
  button.setAttribute("aria-disabled", Boolean(reason));
}

const isDisabled = (button) => button.getAttribute("aria-disabled") === "true";

for (const type of ["pointerdown", "click"]) {
  const showDisabledReason = (event) => {
    const button = event.target.closest?.("[aria-disabled=true]");
    if (!button) return;
    event.preventDefault();
    event.stopPropagation();
    showMessage(button.title);
  };
  addEventListener(type, showDisabledReason, { capture: true });
}

export function cancelHolds() {
  for (const cancelHold of holdCancellers) cancelHold();
}

// `prepareAction` is called at the start of the hold, and returns the function to call at its end.
export function bindHold(button, prepareAction) {
  let timer = null;
  let press = null; // the pointer, and the button's bounds at pointerdown: a new fault may move the button afterwards
  const cancelHold = () => {
    clearTimeout(timer);
    timer = press = null;
    button.classList.remove("held");
  };
  const startHold = () => {
    if (timer !== null) return;
    if (isDisabled(button)) return showMessage(button.title);
    const action = prepareAction();
    button.classList.add("held");
    timer = setTimeout(() => {
      cancelHold();
      if (isDisabled(button)) showMessage(button.title);
      else action();
    }, HOLD_MS);
  };
  const interruptHold = () => {
    if (timer !== null) showMessage(`Keep it pressed to ${button.dataset.hold}.`);
    cancelHold();
  };
  button.addEventListener("pointerdown", (event) => {
    if (event.button) return;
    press = { pointerId: event.pointerId, bounds: button.getBoundingClientRect() };
    startHold();
  });
  button.addEventListener("keydown", (event) => [" ", "Enter"].includes(event.key) && !event.repeat && startHold());
  addEventListener("pointermove", ({ pointerId, clientX, clientY }) => {
    if (!press || pointerId !== press.pointerId) return;
    const { left, right, top, bottom } = press.bounds;
    if (Math.max(left - clientX, clientX - right, top - clientY, clientY - bottom) > HOLD_TOLERANCE_PX) interruptHold();
  });
  for (const type of ["pointerup", "pointercancel", "keyup"]) addEventListener(type, interruptHold, { capture: true });
  button.addEventListener("blur", interruptHold);
  holdCancellers.add(cancelHold);
}

document.addEventListener("visibilitychange", cancelHolds);
addEventListener("contextmenu", (event) => event.target.matches("input, textarea") || event.preventDefault());
