// The sprayer's latest state, and commands to it.

import { bindHold, reportErrors, showMessage } from "./controls.js";
import { requestJson } from "./link.js";

export const CONNECTION_TIMEOUT_MS = 1000;

export let view = null;
export let lastResponseMs = performance.now();
const viewListeners = [];

export const addViewListener = (listener) => viewListeners.push(listener);

export function applyView(latestView) {
  if (view && latestView.at_s < view.at_s && performance.now() - lastResponseMs < CONNECTION_TIMEOUT_MS) return; // out-of-order response
  [view, lastResponseMs] = [latestView, performance.now()];
  for (const listener of viewListeners) listener(view);
}

// Returns true on success. The daemon rejects the command if `seenS` is too old, or precedes a Disarm.
export const sendCommand = (command, seenS = view?.at_s) =>
  reportErrors(async () => {
    showMessage("");
    applyView(await requestJson("api/command", { ...command, seen_s: seenS }));
    return true;
  });

// Timestamped at the start of the hold, so that a Disarm from another device during it takes precedence.
export function bindHoldCommand(button, buildCommand, onSuccess = () => {}) {
  bindHold(button, () => {
    const seenS = view.at_s;
    return async () => (await sendCommand(buildCommand(), seenS)) && onSuccess();
  });
}
