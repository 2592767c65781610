// Forms, lists of facts, and requests that take a few seconds.

import { reportErrors, showMessage } from "./controls.js";
import { createElement } from "./dom.js";
import { requestJson } from "./link.js";

const LONG_FACT_LENGTH = 24; // a longer text has a row of its own
const SLOW_REQUEST_TIMEOUT_MS = 60000;

export const requestSlowJson = (path, body, method) => requestJson(path, body, SLOW_REQUEST_TIMEOUT_MS, method);

// A type="number" input reads "2,5" as 25 in some locales, so numbers are text inputs.
function parseNumberInput(input) {
  const text = input.value.trim().replace("−", "-");
  const isAmbiguous = /^-?[1-9]\d{0,2},\d{3}$/.test(text);
  const isValid = /^(-?(\d+[.,]?\d*|[.,]\d+))?$/.test(text);
  input.setCustomValidity(isAmbiguous ? "Leave out the comma, or write decimals with a point." : isValid ? "" : "Type a number, such as 2.5.");
  return text ? Number(text.replace(",", ".")) : null;
}

function readInput(input) {
  if ("number" in input.dataset) return parseNumberInput(input);
  return "boolean" in input.dataset ? input.value === "true" : input.value.trim();
}

const listInputs = (form) => [...form.elements].filter((element) => element.name && !element.matches("button"));

// Returns null if an input is invalid. An input named "a.b" gives {a: {b: value}}.
export function readForm(form) {
  const values = {};
  for (const input of listInputs(form)) {
    const [key, innerKey] = input.name.split(".");
    values[key] = innerKey ? { ...values[key], [innerKey]: readInput(input) } : readInput(input);
  }
  return form.reportValidity() ? values : null;
}

export function fillForm(form, values) {
  form.reset();
  for (const input of listInputs(form)) {
    const value = input.name.split(".").reduce((parent, key) => parent?.[key], values);
    if (value != null) input.value = value;
  }
}

// Ignores further calls for `element` until `task` ends, so that a double tap creates nothing twice.
export async function runExclusively(element, task) {
  if (element.ariaBusy === "true") return;
  element.ariaBusy = "true";
  showMessage("");
  await reportErrors(task).finally(() => (element.ariaBusy = "false"));
}

export const bindClick = (button, task) => (button.onclick = () => runExclusively(button, task));

export function bindSubmit(form, submitValues) {
  form.noValidate = true;
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    const values = readForm(form);
    if (values) runExclusively(form, () => submitValues(values, event.submitter?.value));
  });
}

// `facts` are [label, text]. One with no text is omitted.
export const createFacts = (facts) =>
  facts.filter(([, text]) => text).map(([label, text]) => createElement("div", "", createElement("dt", "", label), createElement("dd", text.length > LONG_FACT_LENGTH ? "long" : "", text)));

export const formatQuantity = (value, unit) => (value == null ? "" : `${Math.abs(value) >= 1000 ? Math.round(value) : +value.toPrecision(3)} ${unit}`);

export const formatArea = (areaHa) => (areaHa != null && areaHa < 0.1 ? formatQuantity(areaHa * 1e4, "m²") : formatQuantity(areaHa, "ha"));

export const joinTexts = (...texts) => texts.filter(Boolean).join(" · ");

export function createListButton(title, detail, onclick) {
  return Object.assign(createElement("button", "list-item", createElement("strong", "", title), createElement("small", "", detail)), { onclick });
}
