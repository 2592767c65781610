// The map of the cab page and of the report. SVG user units are metres, with y down.
//
// `figure` contains one <svg>. Each child with data-label and data-colour is a layer, and has an entry in the legend.

const ZOOM_STEP = 2;
const WHEEL_ZOOM_STEP = 1.25;
const MAX_SCALE_BAR_PX = 120;

const clamp = (value, min, max) => Math.min(max, Math.max(min, value));

function createMapElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export class MapView extends EventTarget {
  #svg;
  #viewport;
  #scaleBar;
  #legend;
  #buttons;
  #maxPxPerM;
  #bounds = { x: 0, y: 0, width: 1, height: 1 };
  #focus = null; // the point that the zoom buttons approach from the full view
  #centre = null; // as requested; `visibleBox` limits it to the bounds. null: the focus
  #pxPerM = 0; // 0: fit the bounds
  #sizePx = { width: 1, height: 1 };
  #pointers = new Map();

  // Dispatches "change" after the visible box changes.
  constructor(figure, { maxPxPerM, northDeg = null }) {
    super();
    this.#maxPxPerM = maxPxPerM;
    this.#svg = figure.querySelector("svg");
    this.#scaleBar = createMapElement("div", { className: "map-scale" });
    this.#legend = createMapElement("figcaption", { className: "map-legend" });
    const north = createMapElement("div", { className: "map-north", hidden: northDeg === null }, "▲\nN");
    north.style.rotate = `${northDeg ?? 0}deg`;
    this.#buttons = createMapElement("div", { className: "map-buttons" });
    this.addButton("+", "Zoom in", () => this.zoomBy(ZOOM_STEP));
    this.addButton("−", "Zoom out", () => this.zoomBy(1 / ZOOM_STEP));
    this.addButton("All", "Show all", () => this.reset());
    this.#viewport = createMapElement("div", { className: "map-viewport" }, this.#svg, this.#scaleBar, north);
    figure.prepend(this.#viewport, this.#buttons, this.#legend);
    this.updateLegend();
    this.#bindGestures();
    new ResizeObserver(([{ contentRect }]) => {
      if (!contentRect.width || !contentRect.height) return;
      this.#sizePx = contentRect;
      this.#render();
    }).observe(this.#viewport);
  }

  get pxPerM() {
    const fitPxPerM = Math.min(this.#sizePx.width / this.#bounds.width, this.#sizePx.height / this.#bounds.height);
    return Math.max(fitPxPerM, Math.min(this.#pxPerM, this.#maxPxPerM));
  }

  get visibleBox() {
    const bounds = this.#bounds;
    const centre = this.#centre ?? this.#focus ?? { x: bounds.x + bounds.width / 2, y: bounds.y + bounds.height / 2 };
    const [width, height] = [this.#sizePx.width / this.pxPerM, this.#sizePx.height / this.pxPerM];
    const clampStart = (middle, size, min, extent) => (size >= extent ? min + (extent - size) / 2 : clamp(middle - size / 2, min, min + extent - size));
    return { x: clampStart(centre.x, width, bounds.x, bounds.width), y: clampStart(centre.y, height, bounds.y, bounds.height), width, height };
  }

  addButton(text, ariaLabel, onclick) {
    this.#buttons.append(createMapElement("button", { ariaLabel, onclick }, text));
  }

  setBounds({ x, y, width, height }, focus = null) {
    [this.#bounds, this.#focus] = [{ x, y, width, height }, focus];
    this.#render();
  }

  centreOn(point, pxPerM = this.#pxPerM) {
    [this.#centre, this.#pxPerM] = [point, pxPerM];
    this.#render();
  }

  zoomBy(factor) {
    this.centreOn(this.#centre, this.pxPerM * factor);
  }

  reset() {
    this.centreOn(null, 0);
  }

  updateLegend() {
    const entries = [...this.#svg.querySelectorAll("[data-label]")].map((layer) => {
      const checkbox = createMapElement("input", { type: "checkbox", checked: layer.style.display !== "none" });
      checkbox.onchange = () => (layer.style.display = checkbox.checked ? "" : "none");
      const key = createMapElement("span", { className: "map-key" });
      key.style["outline" in layer.dataset ? "border" : "background"] = `${"outline" in layer.dataset ? "2px solid " : ""}${layer.dataset.colour}`;
      return createMapElement("label", {}, ...("fixed" in layer.dataset ? [] : [checkbox]), key, layer.dataset.label);
    });
    this.#legend.replaceChildren(...entries);
  }

  #render() {
    const { x, y, width, height } = this.visibleBox;
    const viewBox = `${x} ${y} ${width} ${height}`;
    if (viewBox !== this.#svg.getAttribute("viewBox")) this.#svg.setAttribute("viewBox", viewBox);
    const maxLengthM = MAX_SCALE_BAR_PX / this.pxPerM;
    const power = 10 ** Math.floor(Math.log10(maxLengthM));
    const lengthM = power * ([5, 2].find((step) => step * power <= maxLengthM) ?? 1);
    // Relative sizes stay correct on paper, where the map is scaled without a resize event.
    this.#scaleBar.style.width = `${(100 * lengthM) / width}%`;
    this.#scaleBar.textContent = `${+lengthM.toPrecision(1)} m`;
    this.#viewport.style.setProperty("--visible-aspect", width / height);
    this.#viewport.classList.toggle("zoomed", width < 0.999 * this.#bounds.width || height < 0.999 * this.#bounds.height);
    this.dispatchEvent(new Event("change"));
  }

  // Zooms by `factor`, and moves the ground under the client point `from` to the client point `to`.
  #transform(from, to, factor) {
    const [box, rectangle, previousPxPerM] = [this.visibleBox, this.#svg.getBoundingClientRect(), this.pxPerM];
    this.#pxPerM = previousPxPerM * factor;
    const getCentre = (axis, sizePx) => box[axis] + (from[axis] - rectangle[axis]) / previousPxPerM + (rectangle[axis] + sizePx / 2 - to[axis]) / this.pxPerM;
    this.centreOn({ x: getCentre("x", rectangle.width), y: getCentre("y", rectangle.height) }, this.pxPerM);
  }

  #measurePointers() {
    const [first, second = first] = this.#pointers.values();
    return { x: (first.x + second.x) / 2, y: (first.y + second.y) / 2, spanPx: Math.hypot(first.x - second.x, first.y - second.y) };
  }

  #bindGestures() {
    const svg = this.#svg;
    svg.addEventListener("pointerdown", (event) => {
      if (event.button) return;
      svg.setPointerCapture(event.pointerId);
      this.#pointers.set(event.pointerId, { x: event.clientX, y: event.clientY });
    });
    svg.addEventListener("pointermove", (event) => {
      if (!this.#pointers.has(event.pointerId)) return;
      const before = this.#measurePointers();
      this.#pointers.set(event.pointerId, { x: event.clientX, y: event.clientY });
      const after = this.#measurePointers();
      this.#transform(before, after, before.spanPx && after.spanPx ? after.spanPx / before.spanPx : 1);
    });
    for (const type of ["pointerup", "pointercancel"]) svg.addEventListener(type, (event) => this.#pointers.delete(event.pointerId));
    const zoomAtPointer = (event) => {
      event.preventDefault();
      const point = { x: event.clientX, y: event.clientY };
      this.#transform(point, point, WHEEL_ZOOM_STEP ** -Math.sign(event.deltaY));
    };
    svg.addEventListener("wheel", zoomAtPointer, { passive: false });
  }
}
