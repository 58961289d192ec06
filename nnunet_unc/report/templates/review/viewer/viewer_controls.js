// The mouse on the pictures, and the controls and the legend around them. Takes from dom.js and slice_view.js.
"use strict";

const CLICK_PIXELS = 4;
const WHEEL_PIXELS_PER_STEP = 40;
/** @type {LegendName[]} */
const REVIEW_LEGEND = ["selected", "in mask", "candidate", "rejected", "other labels", "missed"];

class ViewerControls {
  /**
   * @param {Viewer} viewer
   * @param {ControlsHost} host
   */
  constructor(viewer, { legend = REVIEW_LEGEND, onPick, onPoint }) {
    this.viewer = viewer;
    this.legend = legend;
    this.onPick = onPick;
    this.onPoint = onPoint;
    this.isPlacing = false;
    /** @type {Drag | null} */
    this.drag = null;
    this.wheelPixels = 0;
    byId("channel").onchange = () => viewer.setChannel(Number(byId("channel").value));
    byId("plane").onchange = () => viewer.setPlane(Number(byId("plane").value));
    byId("layer").onchange = () => viewer.setLayer(Number(byId("layer").value));
    byId("slice").oninput = () => {
      if (viewer.scene) viewer.setSlice(viewer.scene.geometry.sliceIndex(viewer.axis, byId("slice").valueAsNumber));
    };
    byId("views").addEventListener("wheel", event => this.onWheel(event), { passive: false });
    byId("views").oncontextmenu = event => event.preventDefault();
    const { canvas } = viewer.main;
    canvas.onpointerdown = event => this.onPress(event);
    canvas.onpointermove = event => this.onMove(event);
    canvas.onpointerup = event => this.onRelease(event);
    canvas.onpointercancel = () => {
      this.drag = null;
    };
    for (const side of viewer.sides) side.canvas.onclick = event => this.onSideClick(side, event);
  }

  /**
   * The buttons and keys that move through the pictures.
   * @returns {Command[]}
   */
  commands() {
    const { viewer } = this;
    return [
      { keys: ["PageUp", ","], run: () => viewer.stepSlice(-1) },
      { keys: ["PageDown", "."], run: () => viewer.stepSlice(1) },
      { button: "zoom-in", keys: ["+", "="], run: () => viewer.zoomBy(1) },
      { button: "zoom-out", keys: ["-"], run: () => viewer.zoomBy(-1) },
      { button: "whole", keys: ["f"], run: () => viewer.showWhole() },
      { button: "recentre", keys: ["g"], run: () => viewer.recentre() },
      { button: "outline", keys: ["o"], run: () => viewer.toggle("outlines") },
      { keys: ["i"], run: () => viewer.toggle("smooth") },
      { keys: ["c"], run: () => this.nextChannel() },
      { keys: ["v"], run: () => this.nextPlane() },
      ...[0, 1, 2].map(layer => ({ keys: [String(layer + 1)], run: () => viewer.setLayer(layer) })),
    ];
  }

  /**
   * A notch of a mouse's wheel is one step. A touchpad's small movements add up to one.
   * @param {WheelEvent} event
   */
  onWheel(event) {
    event.preventDefault();
    const inPixels = event.deltaMode === WheelEvent.DOM_DELTA_PIXEL;
    this.wheelPixels += inPixels ? event.deltaY : Math.sign(event.deltaY) * WHEEL_PIXELS_PER_STEP;
    if (Math.abs(this.wheelPixels) < WHEEL_PIXELS_PER_STEP || !this.viewer.scene) return;
    const direction = Math.sign(this.wheelPixels);
    const { main } = this.viewer;
    this.wheelPixels = 0;
    if (!event.ctrlKey && !event.metaKey) this.viewer.stepSlice(direction);
    else this.viewer.zoomBy(-direction, event.target === main.canvas ? main.pointAt(event) : undefined);
  }

  /** @param {PointerEvent} event */
  onPress(event) {
    this.drag = {
      x: event.clientX,
      y: event.clientY,
      hasMoved: false,
      setsWindow: event.button === 2 || event.shiftKey,
    };
    this.viewer.main.canvas.setPointerCapture(event.pointerId);
  }

  /** @param {PointerEvent} event */
  onMove({ clientX, clientY }) {
    const { drag, viewer } = this;
    if (!drag || !viewer.scene) return;
    const right = clientX - drag.x;
    const down = clientY - drag.y;
    if (!drag.hasMoved && Math.hypot(right, down) < CLICK_PIXELS) return;
    drag.x = clientX;
    drag.y = clientY;
    drag.hasMoved = true;
    if (drag.setsWindow) viewer.windowing.drag(right, down);
    else viewer.pan(right, down);
  }

  /** @param {PointerEvent} event */
  onRelease(event) {
    const { drag, viewer } = this;
    this.drag = null;
    if (!drag || drag.hasMoved || drag.setsWindow || !viewer.scene) return;
    const point = viewer.main.pointAt(event);
    if (!viewer.scene.geometry.contains(point)) return;
    const finding = viewer.scene.findingAt(point);
    if (this.isPlacing) {
      this.setPlacing(false);
      this.onPoint(point);
    } else if (finding && finding !== viewer.finding) {
      this.onPick(finding);
    } else {
      viewer.cursor = point;
      viewer.draw();
    }
  }

  /**
   * @param {SliceView} side
   * @param {MouseEvent} event
   */
  onSideClick(side, event) {
    const { viewer } = this;
    if (!side.view || !viewer.scene) return;
    const point = side.pointAt(event);
    if (viewer.scene.geometry.contains(point)) viewer.goTo(point);
  }

  /**
   * While a point is being placed, the next click on the large picture marks a missed lesion.
   * @param {boolean} isPlacing
   */
  setPlacing(isPlacing) {
    const { scene } = this.viewer;
    this.isPlacing = isPlacing && Boolean(scene);
    byId("missed").ariaPressed = String(this.isPlacing);
    this.viewer.main.canvas.classList.toggle("placing", this.isPlacing);
    const prompt = this.isPlacing ? `Click on the missed ${required(scene).label.name}. Escape cancels.` : "";
    this.viewer.say(prompt, { lasting: true });
  }

  nextChannel() {
    const { scene } = this.viewer;
    if (scene) this.viewer.setChannel(following(scene.scan.channels, scene.channel).number);
  }

  nextPlane() {
    const { scene, axis } = this.viewer;
    if (scene) this.viewer.setPlane(following(scene.geometry.planes, axis));
  }

  render() {
    const { axis, windowing, outlines, layer } = this.viewer;
    const scene = required(this.viewer.scene);
    const cursor = required(this.viewer.cursor);
    const { geometry, scan, label, map } = scene;
    fillSelect(
      byId("channel"),
      scan.channels.map(({ number, name }) => [number, name]),
      scene.channel.number,
    );
    fillSelect(
      byId("plane"),
      geometry.planes.map(plane => [plane, geometry.planeName(plane)]),
      axis,
    );
    const layers = ["image", ...label.maps.map(({ kind }) => kind)];
    fillSelect(
      byId("layer"),
      layers.map((name, index) => [index, `${index + 1} ${name}`]),
      layer,
    );
    byId("slice").max = String(geometry.shape[axis]);
    byId("slice").value = String(geometry.sliceNumber(axis, cursor[axis]));
    byId("slice").disabled = geometry.shape[axis] === 1;
    byId("outline").ariaPressed = String(outlines);
    windowing.render();
    this.renderLegend(scene);
    if (map) this.renderColourBar(map);
    byId("bar").hidden = !map;
  }

  /** @param {Scene} scene */
  renderLegend({ mask }) {
    const names = this.legend.filter(name => mask || name !== "other labels");
    byId("outline-legend").replaceChildren(
      ...names.map(name => {
        /** @type {Outline} */
        const outline = name === "missed" ? { colour: POINT_COLOUR, width: 2 } : OUTLINES[name];
        const swatch = element("i");
        swatch.style.color = outline.colour;
        swatch.style.borderStyle = outline.dashed ? "dotted" : "solid";
        return element("span", {}, swatch, name);
      }),
    );
  }

  /** @param {ReviewData.Map} map */
  renderColourBar({ kind, top }) {
    const [start, end] = byId("bar").querySelectorAll("span");
    const canvas = byTag(byId("bar"), "canvas");
    const bytes = Uint8ClampedArray.from(this.viewer.colours[kind].flatMap(colour => [...colour, 255]));
    contextOf(canvas).putImageData(new ImageData(bytes, canvas.width, 1), 0, 0);
    start.textContent = `${kind} 0`;
    end.textContent = String(Number(top.toFixed(2)));
  }
}
