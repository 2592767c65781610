// A map of geographic data: a field's outlines, a job's coverage tiles and the machine.

import { sendRequest } from "./link.js";
import { MapView } from "./map.js";

const EQUATOR_M = 40075016.686;
const TILE_PX = 256;
const MAX_TILE_REQUESTS = 3; // a browser opens six connections; the rest stay free for the state and for Disarm
const TILE_TIMEOUT_MS = 10000;
const MAX_CACHED_TILES = 96;
const MAX_PX_PER_M = 40;
const FOLLOW_PX_PER_M = 4;
const MIN_MARGIN_M = 8;
const MARGIN_FRACTION = 0.04;
const MAX_MACHINE_DISTANCE_M = 1000; // a machine further away is not included in the bounds
const OUTLINE_LAYERS = { boundary: ["Boundary", "#2e9d42"], no_spray: ["No spray", "#e03131"] };

function createSvgElement(tag, attributes = {}, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

// Web Mercator, from 0 to 1 on each axis.
const toMercator = ([longitude, latitude]) => [longitude / 360 + 0.5, 0.5 - Math.asinh(Math.tan((latitude * Math.PI) / 180)) / (2 * Math.PI)];
const isIntersecting = (a, b) => a.x <= b.x + b.width && b.x <= a.x + a.width && a.y <= b.y + b.height && b.y <= a.y + a.height;
const expandBox = ({ x, y, width, height }, marginM) => ({ x: x - marginM, y: y - marginM, width: width + 2 * marginM, height: height + 2 * marginM });

function mergeBoxes(boxes) {
  const [x, y] = ["x", "y"].map((axis) => Math.min(...boxes.map((box) => box[axis])));
  return { x, y, width: Math.max(...boxes.map((box) => box.x + box.width)) - x, height: Math.max(...boxes.map((box) => box.y + box.height)) - y };
}

export class FieldMap {
  #view;
  #canFollow;
  #layers = Object.fromEntries(["coverage", "legend", "outlines", "track", "machine"].map((name) => [name, createSvgElement("g", { class: name })]));
  #origin = null; // Mercator coordinates
  #worldM = EQUATOR_M; // the Mercator unit at the origin's latitude
  #boxes = {}; // of the outlines, the coverage and the track
  #machine = null;
  #coverage = null;
  #tiles = new Map();
  #requestCount = 0;

  constructor(figure, { canFollow = false } = {}) {
    figure.append(createSvgElement("svg", { role: "img", "aria-label": "Map" }, ...Object.values(this.#layers)));
    this.#view = new MapView(figure, { maxPxPerM: MAX_PX_PER_M, northDeg: 0 });
    this.#canFollow = canFollow;
    if (canFollow) this.#view.addButton("Me", "Follow the sprayer", () => this.#view.centreOn(null, Math.max(this.#view.pxPerM, FOLLOW_PX_PER_M)));
    this.#view.addEventListener("change", () => {
      this.#layers.machine.querySelector(".arrow")?.setAttribute("transform", `scale(${1 / this.#view.pxPerM})`);
      this.#updateTiles();
    });
    this.figure = figure;
    this.clear();
  }

  clear() {
    for (const layer of Object.values(this.#layers)) layer.replaceChildren();
    [this.#origin, this.#boxes, this.#machine, this.#coverage, this.#tiles] = [null, {}, null, null, new Map()];
    this.#view.reset();
    this.#view.updateLegend();
    this.#updateBounds();
  }

  // `collection` is GeoJSON. Features that `isSelected` rejects are drawn faintly.
  showOutlines(collection, isSelected = () => true) {
    const holes = collection.features
      .filter(({ properties, geometry }) => properties.role === "boundary" && geometry.type === "Polygon" && geometry.coordinates.length > 1)
      .map(({ properties, geometry }) => ({ properties: { ...properties, role: "no_spray" }, geometry: { ...geometry, coordinates: geometry.coordinates.slice(1) } }));
    const layers = Object.entries(OUTLINE_LAYERS).flatMap(([role, [label, colour]]) => {
      const paths = [...collection.features, ...holes]
        .filter((feature) => feature.properties.role === role)
        .map((feature) => this.#drawGeometry(feature.geometry, { opacity: isSelected(feature) ? 1 : 0.25 }));
      const attributes = { class: role, color: colour, "data-label": label, "data-colour": colour, "data-outline": "", "data-fixed": "" };
      return paths.length ? [createSvgElement("g", attributes, ...paths)] : [];
    });
    this.#layers.outlines.replaceChildren(...layers);
    this.#view.updateLegend();
    this.#boxes.outlines = this.#projectBox(collection.bbox);
    this.#updateBounds();
  }

  showTrack(coordinates) {
    this.#layers.track.replaceChildren(...(coordinates.length ? [this.#drawGeometry({ type: "LineString", coordinates })] : []));
    this.#boxes.track = coordinates.length ? this.#layers.track.getBBox() : null;
    this.#updateBounds();
  }

  // `coverage` is a response of /api/map, and `query` selects its job.
  showCoverage(coverage, query) {
    if (!this.#coverage) {
      const createEntry = (entry) => createSvgElement("g", { "data-label": entry.class[0].toUpperCase() + entry.class.slice(1), "data-colour": entry.colour, "data-fixed": "" });
      this.#layers.legend.replaceChildren(...coverage.legend.map(createEntry));
      this.#view.updateLegend();
    }
    this.#coverage = { ...coverage, query };
    this.#boxes.coverage = this.#projectBox(coverage.bounds);
    const changedBox = this.#projectBox(coverage.changed);
    for (const tile of this.#tiles.values()) tile.isStale ||= tile.hasFailed || Boolean(changedBox && isIntersecting(tile.box, changedBox));
    this.#updateBounds();
  }

  showMachine({ position, boom_left_m, boom_right_m }) {
    const layer = this.#layers.machine;
    this.#machine = position && this.#project([position.longitude, position.latitude]);
    layer.style.display = position ? "" : "none";
    if (position) {
      if (!layer.children.length) layer.append(createSvgElement("path", { class: "boom" }), createSvgElement("path", { class: "arrow" }));
      const hasHeading = position.heading_deg !== null;
      layer.firstChild.setAttribute("d", hasHeading ? `M${boom_left_m} 0H${boom_right_m}` : "");
      layer.lastChild.setAttribute("d", hasHeading ? "M0 -20L9 0H-9z" : "M0 -7a7 7 0 1 0 .01 0z");
      layer.setAttribute("transform", `translate(${this.#machine.x} ${this.#machine.y}) rotate(${position.heading_deg ?? 0})`);
    }
    this.#updateBounds();
  }

  #project(coordinates) {
    const [u, v] = toMercator(coordinates);
    if (!this.#origin) [this.#origin, this.#worldM] = [[u, v], EQUATOR_M * Math.cos((coordinates[1] * Math.PI) / 180)];
    return { x: (u - this.#origin[0]) * this.#worldM, y: (v - this.#origin[1]) * this.#worldM };
  }

  #projectBox(bbox) {
    if (!bbox) return null;
    const [topLeft, bottomRight] = [this.#project([bbox[0], bbox[3]]), this.#project([bbox[2], bbox[1]])];
    return { ...topLeft, width: bottomRight.x - topLeft.x, height: bottomRight.y - topLeft.y };
  }

  #drawGeometry({ type, coordinates }, attributes = {}) {
    const formatPoint = ({ x, y }) => `${x.toFixed(2)} ${y.toFixed(2)}`;
    const lines = { Point: [[coordinates, coordinates]], LineString: [coordinates] }[type] ?? coordinates;
    const d = lines.map((line) => `M${line.map((point) => formatPoint(this.#project(point))).join(" ")}`).join("");
    return createSvgElement("path", { d, class: type.toLowerCase(), ...attributes });
  }

  #updateBounds() {
    const boxes = Object.values(this.#boxes).filter(Boolean);
    const machineBox = this.#machine && { ...this.#machine, width: 0, height: 0 };
    const isMachineNear = machineBox && (!boxes.length || isIntersecting(expandBox(machineBox, MAX_MACHINE_DISTANCE_M), mergeBoxes(boxes)));
    if (isMachineNear) boxes.push(expandBox(machineBox, MIN_MARGIN_M));
    this.figure.classList.toggle("empty", !boxes.length);
    if (!boxes.length) return;
    const bounds = mergeBoxes(boxes);
    const marginM = Math.max(MIN_MARGIN_M, MARGIN_FRACTION * Math.max(bounds.width, bounds.height));
    const { x, y, width, height } = this.#boxes.coverage ?? this.#boxes.outlines ?? bounds;
    const focus = isMachineNear && this.#canFollow ? this.#machine : { x: x + width / 2, y: y + height / 2 };
    this.#view.setBounds(expandBox(bounds, marginM), focus);
  }

  #listVisibleTiles() {
    const [box, { min_zoom, max_zoom }] = [this.#view.visibleBox, this.#coverage];
    const zoom = Math.min(max_zoom, Math.max(min_zoom, Math.round(Math.log2((this.#worldM * this.#view.pxPerM) / TILE_PX))));
    const sizeM = this.#worldM / 2 ** zoom;
    const [originX, originY] = this.#origin.map((fraction) => fraction * 2 ** zoom);
    const tiles = [];
    for (let row = Math.floor(originY + box.y / sizeM); row < originY + (box.y + box.height) / sizeM; row++) {
      for (let column = Math.floor(originX + box.x / sizeM); column < originX + (box.x + box.width) / sizeM; column++) {
        const [key, tileBox] = [`${zoom}/${column}/${row}`, { x: (column - originX) * sizeM, y: (row - originY) * sizeM, width: sizeM, height: sizeM }];
        if (!isIntersecting(tileBox, this.#boxes.coverage)) continue;
        if (!this.#tiles.has(key)) this.#tiles.set(key, { key, zoom, box: tileBox, isStale: true, requestedMs: -1 });
        tiles.push(this.#tiles.get(key));
      }
    }
    return tiles;
  }

  #updateTiles() {
    if (!this.#boxes.coverage || !this.figure.checkVisibility()) return;
    const visibleTiles = this.#listVisibleTiles();
    // Tiles of another zoom remain until these replace them.
    const isComplete = visibleTiles.every((tile) => tile.isLoaded);
    this.figure.dataset.complete = isComplete;
    for (const tile of isComplete ? this.#tiles.values() : []) {
      if (visibleTiles.includes(tile) || (tile.zoom === visibleTiles[0]?.zoom && this.#tiles.size <= MAX_CACHED_TILES)) continue;
      tile.image?.remove();
      this.#tiles.delete(tile.key);
    }
    const staleTiles = visibleTiles.filter((tile) => tile.isStale && !tile.isLoading).sort((a, b) => a.requestedMs - b.requestedMs);
    for (const tile of staleTiles.slice(0, MAX_TILE_REQUESTS - this.#requestCount)) this.#loadTile(tile);
  }

  async #loadTile(tile) {
    Object.assign(tile, { isStale: false, isLoading: true, hasFailed: false, requestedMs: performance.now() });
    this.#requestCount++;
    try {
      const blob = await (await sendRequest(`api/map/tile/${tile.key}?${this.#coverage.query}`, undefined, TILE_TIMEOUT_MS)).blob();
      const image = blob.size ? await this.#decodeTile(blob, tile.box) : null;
      tile.image?.remove();
      if (image && this.#tiles.get(tile.key) === tile) this.#layers.coverage.append(image);
      Object.assign(tile, { image, isLoaded: true });
    } catch {
      tile.hasFailed = true; // retried with the next coverage
    }
    tile.isLoading = false;
    this.#requestCount--;
    this.#updateTiles();
  }

  async #decodeTile(blob, box) {
    const href = URL.createObjectURL(blob);
    const image = createSvgElement("image", { ...box, href });
    await new Promise((onload, onerror) => Object.assign(image, { onload, onerror })).finally(() => URL.revokeObjectURL(href));
    return image;
  }
}
