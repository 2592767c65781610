// Fields, and their boundaries and no-spray zones from a file or from driving round them.

import { bindHold, reportErrors, setDisabledReason, showMessage } from "./controls.js";
import { $, createButton, formatSentence, renderIfChanged, setText } from "./dom.js";
import { FieldMap } from "./field_map.js";
import { bindClick, bindSubmit, createListButton, fillForm, formatArea, formatQuantity, joinTexts, requestSlowJson, runExclusively } from "./forms.js";
import { closeScreen, openScreen, registerScreen, screenQuery } from "./screens.js";

const MAX_UPLOAD_MB = 16; // as the server's limit
const TRACK_POLL_INTERVAL_MS = 1000;
const ROLE_NAMES = { boundary: "boundary", no_spray: "no-spray zone" };

const [fieldMap, previewMap] = [new FieldMap($("field-map")), new FieldMap($("preview-map"))];
const recordingMap = new FieldMap($("recording-map"), { canFollow: true });
let preview = null; // with the set of `indices` to accept
let nextTrackPollMs = 0;

export function describeDistance({ distance_m }) {
  if (distance_m === 0) return "you are here";
  return distance_m >= 1000 ? formatQuantity(distance_m / 1000, "km away") : formatQuantity(distance_m, "m away");
}

const describeField = (field) => joinTexts(formatArea(field.area_ha) || "no boundary", describeDistance(field));

// The query of the screens that add outlines to the open field.
const buildFieldQuery = () => ({ ...screenQuery, name: $("field-form").elements.name.value.trim() });

function openPreview(newPreview, query) {
  preview = { ...newPreview, indices: new Set(newPreview.geometry.features.map((feature) => feature.properties.index)) };
  openScreen("preview", query, { replace: true });
}

function showPreview() {
  const features = preview.geometry.features;
  const isSelected = (feature) => preview.indices.has(feature.properties.index);
  const selected = features.filter(isSelected);
  const selectedAreaHa = selected.reduce((sum, feature) => sum + (feature.properties.area_ha ?? 0), 0);
  previewMap.showOutlines(preview.geometry, isSelected);
  setText($("preview-title"), `Check the ${ROLE_NAMES[preview.role]}: ${formatArea(selectedAreaHa)}`);
  setDisabledReason($("accept-preview"), !selected.length && "Select at least one shape.");
  for (const button of $("preview-shapes").children) button.ariaPressed = preview.indices.has(button.shapeIndex);
}

function createShapeButton({ properties: { index, name, area_ha } }) {
  const toggleShape = () => {
    if (!preview.indices.delete(index)) preview.indices.add(index);
    showPreview();
  };
  return Object.assign(createButton("", toggleShape, joinTexts(name || `Shape ${index + 1}`, formatArea(area_ha))), { shapeIndex: index });
}

const returnToField = ({ role, ...query }) => openScreen("field", query, { replace: true });

registerScreen("fields", {
  async onCatalog() {
    renderIfChanged($("field-list"), (await requestSlowJson("api/fields")).fields, (fields) =>
      fields.map((field) => createListButton(field.name, describeField(field), () => openScreen("field", { id: field.id }))),
    );
  },
});

registerScreen("field", {
  onOpen({ id, name }) {
    setText($("field-title"), id ? "Field" : "New field");
    fillForm($("field-form"), { name });
    fieldMap.clear();
    $("field-map").hidden = true;
    for (const element of document.querySelectorAll(".stored-field")) element.hidden = !id;
  },
  async onCatalog({ id }) {
    if (!id) return;
    const field = await requestSlowJson(`api/fields/${id}`);
    if (id !== screenQuery.id) return;
    $("field-form").elements.name.value ||= field.name;
    setText($("field-title"), `Field: ${describeField(field)}`);
    $("field-map").hidden = !field.geometry.features.length;
    fieldMap.showOutlines(field.geometry);
    setDisabledReason(document.querySelector("[data-clear=boundary]"), field.area_ha === null && "It has no boundary.");
    setDisabledReason(document.querySelector("[data-clear=no_spray]"), !field.no_spray_count && "It has no no-spray zone.");
  },
  onView: (view) => screenQuery.id && fieldMap.showMachine(view),
});

registerScreen("preview", {
  onOpen(query) {
    if (!preview) return returnToField(query);
    const features = preview.geometry.features.toSorted((a, b) => (a.properties.name ?? "").localeCompare(b.properties.name ?? "", "en", { numeric: true }));
    $("preview-choice").hidden = features.length < 2;
    $("preview-shapes").replaceChildren(...features.map(createShapeButton));
    setText($("preview-notes"), preview.notes.map(formatSentence).join(" "));
    previewMap.clear();
    showPreview();
  },
  onView: (view) => preview && previewMap.showMachine(view),
});

registerScreen("recording", {
  onOpen: () => recordingMap.clear(),
  async onView(view) {
    const recording = view.boundary_recording;
    const status = recording ? `${Math.round(recording.length_m)} m recorded` : `Drive round the ${ROLE_NAMES[screenQuery.role]}`;
    setText($("recording-title"), view.position ? status : "There is no GNSS position");
    [$("recording-start").hidden, $("recording-end").hidden] = [Boolean(recording), !recording];
    recordingMap.showMachine(view);
    if (performance.now() < nextTrackPollMs) return;
    nextTrackPollMs = Infinity;
    await requestSlowJson("api/map").then(({ track }) => recordingMap.showTrack(track), () => {}); // the next poll retries
    nextTrackPollMs = performance.now() + TRACK_POLL_INTERVAL_MS;
  },
});

bindSubmit($("field-form"), async (values) => {
  const field = await requestSlowJson(screenQuery.id ? `api/fields/${screenQuery.id}` : "api/fields", values);
  closeScreen("fields", { field_id: field.id });
});

for (const input of document.querySelectorAll("input[data-role]")) {
  const button = input.previousElementSibling;
  button.addEventListener("click", () => input.click());
  input.addEventListener("change", () => {
    const [[file], query] = [input.files, buildFieldQuery()];
    input.value = ""; // so that choosing the same file again is a change
    if (!file) return;
    if (file.size > MAX_UPLOAD_MB * 2 ** 20) return showMessage(`The file is ${Math.ceil(file.size / 2 ** 20)} MB, and the limit is ${MAX_UPLOAD_MB} MB.`);
    const parameters = new URLSearchParams({ role: input.dataset.role, filename: file.name });
    runExclusively(button, async () => openPreview(await requestSlowJson(`api/previews?${parameters}`, file, "PUT"), query));
  });
}

for (const button of document.querySelectorAll("[data-record]")) {
  button.addEventListener("click", () => openScreen("recording", { ...buildFieldQuery(), role: button.dataset.record }, { replace: true }));
}

for (const button of document.querySelectorAll("[data-clear]")) {
  bindHold(button, () => () => reportErrors(() => requestSlowJson(`api/fields/${screenQuery.id}`, { clear: button.dataset.clear })));
}

bindHold($("delete-field"), () => () =>
  reportErrors(async () => {
    await requestSlowJson(`api/fields/${screenQuery.id}`, undefined, "DELETE");
    closeScreen("fields");
  }),
);

for (const button of document.querySelectorAll("[data-edge]")) {
  bindClick(button, () => requestSlowJson("api/boundary-recording", { action: "start", edge: button.dataset.edge, role: screenQuery.role }));
}

bindClick($("finish-recording"), async () => openPreview(await requestSlowJson("api/boundary-recording", { action: "finish" }), screenQuery));

bindHold($("cancel-recording"), () => () =>
  reportErrors(async () => {
    await requestSlowJson("api/boundary-recording", { action: "cancel" });
    returnToField(screenQuery);
  }),
);

bindClick($("accept-preview"), async () => {
  const { id, name } = screenQuery;
  const selectedNames = new Set(preview.geometry.features.filter(({ properties }) => preview.indices.has(properties.index)).map(({ properties }) => properties.name));
  const target = id ? { field_id: id } : { name: name || (selectedNames.size === 1 && [...selectedNames][0]) || preview.name };
  const field = await requestSlowJson(`api/previews/${preview.id}/accept`, { ...target, indices: [...preview.indices] });
  preview = null;
  returnToField({ ...screenQuery, id: field.id });
});

$("discard-preview").addEventListener("click", () => returnToField(screenQuery));
$("clear-selection").addEventListener("click", () => {
  preview.indices.clear();
  showPreview();
});
