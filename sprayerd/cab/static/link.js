// Requests to the daemon.

import { formatSentence } from "./dom.js";

const REQUEST_TIMEOUT_MS = 2000;
const TOKEN_STORAGE_KEY = "token";

// The link's token is stored once the daemon has accepted it, so that the URL also works without its fragment.
let linkToken = new URLSearchParams(location.hash.slice(1)).get("token")?.replace(/[^ -~]/g, "?");
let storedToken = localStorage.getItem(TOKEN_STORAGE_KEY);
addEventListener("hashchange", () => location.reload());

export class HttpError extends Error {
  constructor(status, body) {
    super(body.error);
    Object.assign(this, { status, body });
  }
}

export const describeError = (error) =>
  error instanceof HttpError ? formatSentence(error.message) : "The sprayer did not confirm that. Check the Wi-Fi.";

// `body` is a Blob to upload, or an object to send as JSON.
export async function sendRequest(path, body, timeoutMs = REQUEST_TIMEOUT_MS, method = body ? "POST" : "GET") {
  const [token, isUpload] = [linkToken || storedToken, body instanceof Blob];
  const response = await fetch(path, {
    method,
    body: isUpload ? body : body && JSON.stringify(body),
    headers: {
      "Content-Type": isUpload ? "application/octet-stream" : "application/json",
      ...(token && { Authorization: `Bearer ${token}` }),
    },
    signal: AbortSignal.timeout(timeoutMs),
    // A Disarm is still sent if the page closes.
    keepalive: body?.action === "disarm",
  });
  if (token !== storedToken && response.ok) localStorage.setItem(TOKEN_STORAGE_KEY, (storedToken = token));
  if (token !== storedToken && storedToken && response.status === 401) {
    linkToken = null;
    return sendRequest(path, body, timeoutMs, method);
  }
  if (response.ok) return response;
  throw new HttpError(response.status, await response.json().catch(() => ({ error: response.statusText })));
}

export const requestJson = async (...parameters) => (await sendRequest(...parameters)).json();

// Fetched by script, since an img element cannot send the token.
export async function loadImage(image, path, timeoutMs) {
  const blob = await (await sendRequest(path, undefined, timeoutMs)).blob();
  URL.revokeObjectURL(image.src);
  image.src = URL.createObjectURL(blob);
}

export async function downloadFile(path, timeoutMs) {
  const response = await sendRequest(path, undefined, timeoutMs);
  const disposition = response.headers.get("Content-Disposition") ?? "";
  const name = /filename\*=UTF-8''([^;]+)/i.exec(disposition)?.[1] ?? /filename="?([^";]+)/.exec(disposition)?.[1] ?? "";
  const href = URL.createObjectURL(await response.blob());
  Object.assign(document.createElement("a"), { href, download: decodeURIComponent(name) }).click();
  setTimeout(() => URL.revokeObjectURL(href), timeoutMs);
}
