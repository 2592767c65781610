// Jobs: the loaded one, a new one, one's record with its downloads, and the diary of all.

import { bindHold, reportErrors, setDisabledReason } from "./controls.js";
import { $, createButton, createElement, renderIfChanged, setText } from "./dom.js";
import { describeDistance } from "./field_screens.js";
import { bindClick, bindSubmit, createFacts, createListButton, fillForm, formatArea, formatQuantity, joinTexts, requestSlowJson } from "./forms.js";
import { downloadFile } from "./link.js";
import { listProducts } from "./product_screens.js";
import { closeScreen, openScreen, registerScreen, screenQuery } from "./screens.js";

const DOWNLOAD_TIMEOUT_MS = 300000;

let loadedJob = null;
let shownJob = null;

// "2027-01-08T14:03:10+11:00" is shown in the job's time zone, not the browser's.
const formatLocalTime = (isoTime) => isoTime?.slice(0, 16).replace("T", " ");
const describeJob = (job) => joinTexts(job.state, job.product?.name, formatLocalTime(job.started_at));
const changeJobState = (job, action) => requestSlowJson(`api/jobs/${job.id}/${action}`, {});

function describeWeather({ wind_kmh, wind_direction, temperature_c, humidity_pct, conditions }) {
  const wind = [formatQuantity(wind_kmh, "km/h"), wind_direction].filter(Boolean).join(" ");
  return joinTexts(wind && `wind ${wind}`, formatQuantity(temperature_c, "°C"), formatQuantity(humidity_pct, "% humidity"), conditions);
}

function listDiaryFacts(job) {
  const { product } = job;
  const describeRefill = (refill) => `${formatLocalTime(refill.at)}: to ${formatQuantity(refill.level_l, "L")}`;
  return [
    ["Field", job.field_name],
    ["Field area", formatArea(job.field_area_ha)],
    ["Growing", joinTexts(job.growing, job.crop)],
    ["Product", joinTexts(product?.name, product?.active_ingredient)],
    ["Registration", product?.registration],
    ["Dose", formatQuantity(product?.dose_per_ha, `${product?.dose_unit}/ha`)],
    ["Rate", formatQuantity(job.rate_l_ha, "L/ha")],
    ["Operator", job.operator],
    ["Started", formatLocalTime(job.started_at)],
    [job.state === "finished" ? "Ended" : "Last armed", formatLocalTime(job.ended_at)],
    ["Coordinates", job.latitude !== null && `${job.latitude.toFixed(5)}, ${job.longitude.toFixed(5)}`],
    ["Weather", describeWeather(job.weather)],
    ["Covered", formatArea(job.covered_ha)],
    ["Sprayed", formatArea(job.sprayed_ha)],
    ["Missed", formatArea(job.missed_ha)],
    ["Mix used", formatQuantity(job.litres, "L")],
    ["Product used", formatQuantity(job.product_used, product?.dose_unit)],
    ["Refills", job.refills.map(describeRefill).join("\n")],
    ["Notes", job.notes],
  ];
}

function showJobControls(controls, job, view) {
  const isLoaded = job?.id === view.job_id;
  const state = (isLoaded && view.job_state) || job?.state;
  const [start, pause, finish] = controls.children;
  controls.hidden = !job || job.source !== "cab" || state === "finished";
  [start.hidden, pause.hidden] = [state === "running", state !== "running"];
  setText(start, state === "planned" ? "Start" : "Resume");
  setDisabledReason(start, view.state !== "disarmed" && "Disarm the sprayer to change the job.");
  setDisabledReason(finish, isLoaded && view.state !== "disarmed" && "Disarm the sprayer to finish the job.");
  finish.hidden = state === "planned";
}

function bindJobControls(controls, getJob) {
  controls.append($("job-controls-template").content.cloneNode(true));
  const [start, pause, finish] = controls.children;
  bindClick(start, async () => {
    await changeJobState(getJob(), "start");
    openScreen("spray");
  });
  bindClick(pause, () => changeJobState(getJob(), "pause"));
  bindHold(finish, () => {
    const job = getJob();
    return () => reportErrors(async () => (await changeJobState(job, "finish")) && openScreen("job", { id: job.id }));
  });
}

function setOptions(select, options, value) {
  select.replaceChildren(new Option("Choose…", ""), ...options.map(([text, id]) => new Option(text, id)));
  select.value = options.some(([, id]) => id === value) ? value : "";
}

registerScreen("jobs", {
  async onCatalog() {
    const { jobs, loaded_id } = await requestSlowJson("api/jobs");
    loadedJob = jobs.find((job) => job.id === loaded_id && job.source === "cab");
    const openJobs = jobs.filter((job) => job !== loadedJob && job.source === "cab" && job.state !== "finished");
    const createJobButton = (job) => createListButton(job.name, describeJob(job), () => openScreen("job", { id: job.id }));
    const selectShownKeys = ({ id, name, state, product, started_at }) => ({ id, name, state, product, started_at });
    renderIfChanged($("loaded-job"), (loadedJob ? [loadedJob] : []).map(selectShownKeys), (list) => list.map(createJobButton));
    renderIfChanged($("job-list"), openJobs, (list) => list.map(createJobButton));
    $("open-jobs").hidden = !openJobs.length;
  },
  onView: (view) => showJobControls($("loaded-job-controls"), loadedJob, view),
});

registerScreen("new-job", {
  async onOpen(query) {
    const { elements } = $("new-job-form");
    const [fieldId, productId] = [query.field_id ?? (query.product_id && elements.field_id.value), query.product_id ?? elements.product_id.value];
    for (const select of [elements.field_id, elements.product_id]) select.replaceChildren();
    const [{ fields, nearest_id }, products, { jobs }] = await Promise.all([requestSlowJson("api/fields"), listProducts(), requestSlowJson("api/jobs")]);
    const fieldOptions = fields.map((field) => [joinTexts(field.name, describeDistance(field)), field.id]);
    setOptions(elements.field_id, fieldOptions, fieldId || nearest_id);
    setOptions(elements.product_id, products.map((product) => [product.name, product.id]), productId);
    elements.operator.value ||= jobs.find((job) => job.operator)?.operator ?? "";
  },
  onView: (view) => setDisabledReason($("start-new-job"), view.state !== "disarmed" && "Disarm the sprayer to change the job."),
});

registerScreen("job", {
  onOpen() {
    shownJob = null;
    $("job-record").hidden = true;
  },
  async onCatalog({ id }) {
    const job = await requestSlowJson(`api/jobs/${id}`);
    if (id !== screenQuery.id) return;
    shownJob = job;
    setText($("job-title"), `${job.name} (${job.state})`);
    renderIfChanged($("job-facts"), listDiaryFacts(job), createFacts);
    for (const button of document.querySelectorAll("[data-download]")) setDisabledReason(button, !job.has_recording && "This job has no recording.");
    $("delete-job").hidden = job.state !== "planned";
    $("job-record").hidden = false;
  },
  onView: (view) => showJobControls($("job-controls"), shownJob, view),
});

registerScreen("edit-job", {
  async onOpen({ id }) {
    $("edit-job-form").hidden = true;
    fillForm($("edit-job-form"), await requestSlowJson(`api/jobs/${id}`));
    $("edit-job-form").hidden = false;
  },
});

registerScreen("diary", {
  async onCatalog() {
    const createEntry = (job) => {
      const heading = createElement("div", "row", createElement("h3", "", `${job.name} (${job.state})`));
      heading.append(createButton("screen-only", () => openScreen("job", { id: job.id }), "Open"));
      return createElement("article", "card", heading, createElement("dl", "", ...createFacts(listDiaryFacts(job))));
    };
    const { jobs } = await requestSlowJson("api/jobs");
    renderIfChanged($("diary-list"), jobs.filter((job) => job.state !== "planned"), (list) => list.map(createEntry));
  },
});

for (const fieldset of document.querySelectorAll(".diary-inputs")) fieldset.append($("diary-inputs-template").content.cloneNode(true));
bindJobControls($("loaded-job-controls"), () => loadedJob);
bindJobControls($("job-controls"), () => shownJob);

bindSubmit($("new-job-form"), async (values, action) => {
  const job = await requestSlowJson("api/jobs", { ...values, timezone: Intl.DateTimeFormat().resolvedOptions().timeZone });
  $("new-job-form").reset();
  // If the start is refused, the planned job stays on screen with the reason.
  openScreen("job", { id: job.id }, { replace: true });
  if (action === "start" && (await changeJobState(job, "start"))) openScreen("spray");
});

bindSubmit($("edit-job-form"), async (values) => {
  await requestSlowJson(`api/jobs/${screenQuery.id}`, values);
  closeScreen("job", { id: screenQuery.id });
});

bindHold($("delete-job"), () => () =>
  reportErrors(async () => {
    await requestSlowJson(`api/jobs/${screenQuery.id}`, undefined, "DELETE");
    closeScreen("jobs");
  }),
);

for (const button of document.querySelectorAll("[data-download]")) {
  bindClick(button, () => downloadFile(`api/jobs/${screenQuery.id}/download/${button.dataset.download}`, DOWNLOAD_TIMEOUT_MS));
}
bindClick($("download-diary"), () => downloadFile("api/diary.csv", DOWNLOAD_TIMEOUT_MS));
for (const button of document.querySelectorAll("[data-print]")) button.addEventListener("click", () => print());
$("edit-job").addEventListener("click", () => openScreen("edit-job", { id: screenQuery.id }));
$("show-job-map").addEventListener("click", () => openScreen("map", { job: screenQuery.id }));
for (const screen of ["field", "product"]) $(`new-job-${screen}`).addEventListener("click", () => openScreen(screen, { next: "new-job" }));
