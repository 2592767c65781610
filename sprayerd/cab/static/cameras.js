// Camera images. A stale image is hidden.

import { $, createElement, resizeChildren, setText } from "./dom.js";
import { loadImage } from "./link.js";

// A browser opens six connections to a server. The rest stay free for the state and for Disarm.
const MAX_REQUESTS = 2;
const DEFAULT_ASPECT_RATIO = 4 / 3;
let pendingRequestCount = 0;

export function showCameras(sections) {
  const cameras = sections.flatMap((section, index) =>
    section.cameras.map((createdS, camera) => ({
      path: `api/picture/${index + 1}/${camera + 1}`,
      name: [section.name, section.cameras.length > 1 ? camera + 1 : ""].join(" ").trim(),
      createdS,
    })),
  );
  const figures = resizeChildren($("cameras"), cameras.length, () =>
    createElement("figure", "", createElement("span"), Object.assign(createElement("img"), { hidden: true }), createElement("figcaption")),
  );
  $("cameras").style.setProperty("--columns", chooseColumnCount(cameras.length, $("cameras").getBoundingClientRect()));
  const staleImages = [];
  cameras.forEach((camera, index) => {
    const [placeholder, image, caption] = figures[index].children;
    image.alt = `Camera ${camera.name}`;
    image.hidden = camera.createdS === null || !image.src;
    setText(placeholder, image.hidden ? "No picture" : "");
    setText(caption, camera.name);
    if (camera.createdS !== null && camera.createdS !== image.createdS) staleImages.push([image, camera]);
  });
  staleImages.sort(([first], [second]) => (first.createdS ?? 0) - (second.createdS ?? 0));
  for (const [image, camera] of staleImages.slice(0, MAX_REQUESTS - pendingRequestCount)) refreshImage(image, camera);
}

// Returns the column count that maximizes the image width.
function chooseColumnCount(count, box) {
  const getImageWidth = (columns) => Math.min(box.width / columns, (DEFAULT_ASPECT_RATIO * box.height) / Math.ceil(count / columns));
  let best = count || 1;
  // One row matches the boom's layout, so more rows must make the images 1.5 times as wide.
  for (let columns = count - 1; columns > 1; columns--) if (getImageWidth(columns) > 1.5 * getImageWidth(best)) best = columns;
  return best;
}

async function refreshImage(image, camera) {
  image.createdS = camera.createdS;
  pendingRequestCount++;
  try {
    await loadImage(image, camera.path);
  } catch {
    image.removeAttribute("src");
  } finally {
    pendingRequestCount--;
  }
}
