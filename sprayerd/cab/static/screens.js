// Navigation between the page's screens. The URL's query stores the screen, so a reload and Back both work.

import { reportErrors, showMessage } from "./controls.js";
import { addViewListener, view } from "./sprayer.js";

const HOME_SCREEN = "spray";

const handlersByScreen = {};
let catalogRevision = null;
let isOpenPending = true; // a screen opens once there is a view

export let currentScreen = HOME_SCREEN;
export let screenQuery = {};

// `onOpen(query)` is called when the screen opens, `onCatalog(query)` then and whenever a field, product or job
// changes, and `onView(view)` for each new state while it is open.
export const registerScreen = (name, handlers) => (handlersByScreen[name] = handlers);

export function openScreen(screen, query = {}, { replace = false } = {}) {
  history[replace ? "replaceState" : "pushState"](null, "", `?${new URLSearchParams({ screen, ...query })}${location.hash}`);
  showMessage("");
  showCurrentScreen();
}

// Replaces the screen with the one that its query names as `next`, or else with `defaultScreen`.
export const closeScreen = (defaultScreen, query) => openScreen(screenQuery.next ?? defaultScreen, query, { replace: true });

export function showCurrentScreen() {
  const { screen, ...query } = Object.fromEntries(new URLSearchParams(location.search));
  const sections = [...document.querySelectorAll("[data-screen]")];
  const current = sections.find((section) => section.dataset.screen === screen) ?? sections.find((section) => section.dataset.screen === HOME_SCREEN);
  [currentScreen, screenQuery, isOpenPending] = [current.dataset.screen, query, true];
  const currentTab = current.dataset.tab ?? currentScreen;
  Object.assign(document.body.dataset, { currentScreen, currentTab });
  for (const section of sections) section.hidden = section !== current;
  for (const tab of document.querySelectorAll("nav button")) tab.setAttribute("aria-pressed", tab.dataset.open === currentTab);
  current.scrollTo(0, 0);
  if (view) updateScreen();
}

function updateScreen() {
  const [handlers, isOpening] = [handlersByScreen[currentScreen], isOpenPending];
  const hasCatalogChanged = catalogRevision !== view.catalog_revision;
  [isOpenPending, catalogRevision] = [false, view.catalog_revision];
  if (isOpening) reportErrors(() => handlers?.onOpen?.(screenQuery));
  if (isOpening || hasCatalogChanged) reportErrors(() => handlers?.onCatalog?.(screenQuery));
  handlers?.onView?.(view);
}

addViewListener(updateScreen);
addEventListener("popstate", showCurrentScreen);
addEventListener("click", ({ target }) => {
  const screen = target.closest?.("[data-open]")?.dataset.open;
  if (screen) openScreen(screen);
});
