// The live map of the loaded job, or of the job in the screen's query.

import { $, setText } from "./dom.js";
import { FieldMap } from "./field_map.js";
import { requestSlowJson } from "./forms.js";
import { describeError } from "./link.js";
import { registerScreen, screenQuery } from "./screens.js";

const POLL_INTERVAL_MS = 1000;

const map = new FieldMap($("live-map"), { canFollow: true });
let shown = {}; // the job's ID, and the revisions that the map shows
let [nextPollMs, errorText] = [0, ""];

async function pollCoverage(job, query) {
  const coverage = await requestSlowJson(`api/map?${new URLSearchParams({ ...query, ...(job.revision && { since: job.revision }) })}`);
  if (job !== shown) return;
  map.showCoverage(coverage, new URLSearchParams(query));
  job.revision = String(coverage.revision);
  if (coverage.geometry_revision === job.geometryRevision) return;
  const geometry = await requestSlowJson(`api/map/geometry?${new URLSearchParams(query)}`);
  if (job !== shown) return;
  map.showOutlines(geometry);
  job.geometryRevision = coverage.geometry_revision;
}

registerScreen("map", {
  async onView(view) {
    const jobId = screenQuery.job ?? view.job_id;
    const isLive = jobId === view.job_id;
    if (jobId !== shown.jobId) {
      shown = { jobId };
      map.clear();
    }
    map.showMachine(isLive ? view : {});
    setText($("map-note"), errorText || (!isLive ? "This job is not loaded." : view.position ? "" : "There is no GNSS position."));
    if (performance.now() < nextPollMs || document.hidden) return;
    nextPollMs = Infinity;
    errorText = await pollCoverage(shown, isLive ? {} : { job: jobId }).then(() => "", describeError);
    nextPollMs = performance.now() + POLL_INTERVAL_MS;
  },
});
