// The Disarm button. A press is resent until the daemon confirms it, also after a reload.

import { $, setText } from "./dom.js";
import { requestJson } from "./link.js";

const RETRY_MS = 500;
const OVERDUE_MS = 400; // a working daemon confirms sooner
const STORAGE_KEY = "pending-disarm";

let pendingId = localStorage.getItem(STORAGE_KEY); // identifies the last unconfirmed press
let pressedMs = -Infinity;
let onConfirmed = () => {};

export const isDisarmPending = () => pendingId !== null;
export const isDisarmOverdue = () => isDisarmPending() && performance.now() - pressedMs >= OVERDUE_MS;

function showDisarm() {
  $("disarm").setAttribute("aria-busy", isDisarmPending());
  setText($("disarm"), isDisarmPending() ? "Disarm pending" : "Disarm");
  $("pending").hidden = !isDisarmOverdue();
}

// Attempts overlap, so that a request lost in the network does not delay the next.
async function sendPendingDisarm() {
  const disarmId = pendingId;
  showDisarm();
  if (disarmId === null) return;
  const view = await requestJson("api/command", { action: "disarm" }).catch(() => null);
  if (!view) return;
  if (pendingId === disarmId) pendingId = null;
  if (localStorage.getItem(STORAGE_KEY) === disarmId) localStorage.removeItem(STORAGE_KEY);
  showDisarm();
  onConfirmed(view);
}

export function bindDisarm(callbacks = {}) {
  onConfirmed = callbacks.onConfirmed ?? onConfirmed;
  const pressDisarm = () => {
    if (!isDisarmPending()) pressedMs = performance.now();
    pendingId = String(Math.random());
    sendPendingDisarm();
    callbacks.onPressed?.();
    setTimeout(showDisarm, OVERDUE_MS + 1);
    localStorage.setItem(STORAGE_KEY, pendingId);
  };
  // A sliding touch fires no click, so it also acts on pointerdown.
  for (const type of ["pointerdown", "click"]) $("disarm").addEventListener(type, pressDisarm);
  sendPendingDisarm();
  setInterval(sendPendingDisarm, RETRY_MS);
}
