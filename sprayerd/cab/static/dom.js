// DOM helpers. Strings from the daemon are set only as text, never as HTML.

export const $ = (id) => document.getElementById(id);
// A file name or a key keeps its letter case.
export const formatSentence = (text) => text.replace(/^[a-z](?![^ ]*[._]\w)/, (letter) => letter.toUpperCase()) + (/[.?!]$/.test(text) ? "" : ".");
export const formatNumber = (value, decimals) => (value == null ? "–" : value.toFixed(decimals));
export const formatThreeDigits = (value) => formatNumber(value, value < 10 ? 2 : value < 100 ? 1 : 0);

export function createElement(tag, className = "", ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

export const createButton = (className, onclick, ...children) =>
  Object.assign(createElement("button", className, ...children), { type: "button", onclick });

// Returns nodes for `text`, with each `span in backticks` as a <code> element.
export const formatCodeSpans = (text) => text.split(/`([^`]*)`/).map((part, index) => (index % 2 ? createElement("code", "", part) : part));

export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export function setMessageText(node, text) {
  if (node.messageText !== text) node.replaceChildren(...formatCodeSpans((node.messageText = text)));
}

export function resizeChildren(parent, count, createChild) {
  while (parent.children.length < count) parent.append(createChild());
  while (parent.children.length > count) parent.lastChild.remove();
  return [...parent.children];
}

// Replacing unchanged children would cancel a touch on one of them.
export function renderIfChanged(parent, data, createChildren) {
  const json = JSON.stringify(data);
  if (parent.renderedJson !== json) parent.replaceChildren(...createChildren(data));
  parent.renderedJson = json;
}
