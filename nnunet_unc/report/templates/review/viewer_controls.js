// The mouse on the pictures, and the controls and the legend around them. Takes from dom.js and slice_view.js.
"use strict";

const CLICK_PIXELS = 4;
const WHEEL_PIXELS_PER_STEP = 40;

/** Calls `onPick(finding)` for a click on a finding, and `onPoint(point)` for a click that marks a missed lesion. */
class ViewerControls {
  constructor(viewer, { onPick, onPoint }) {
    Object.assign(this, { viewer, onPick, onPoint, isPlacing: false, drag: null, wheelPixels: 0 });
    byId("channel").onchange = ({ target }) => viewer.setChannel(Number(target.value));
    byId("plane").onchange = ({ target }) => viewer.setPlane(Number(target.value));
    byId("layer").onchange = ({ target }) => viewer.setLayer(Number(target.value));
    byId("slice").oninput = ({ target }) => {
      if (viewer.scene) viewer.setSlice(viewer.scene.geometry.sliceIndex(viewer.axis, target.valueAsNumber));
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

  /** A notch of a mouse's wheel is one step. A touchpad's small movements add up to one. */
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

  onPress(event) {
    this.drag = {
      x: event.clientX,
      y: event.clientY,
      hasMoved: false,
      setsWindow: event.button === 2 || event.shiftKey,
    };
    event.target.setPointerCapture(event.pointerId);
  }

  onMove({ clientX, clientY }) {
    const { drag, viewer } = this;
    if (!drag || !viewer.scene) return;
    const right = clientX - drag.x;
    const down = clientY - drag.y;
    if (!drag.hasMoved && Math.hypot(right, down) < CLICK_PIXELS) return;
    Object.assign(drag, { x: clientX, y: clientY, hasMoved: true });
    if (drag.setsWindow) viewer.windowing.drag(right, down);
    else viewer.pan(right, down);
  }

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
    } else if (finding && finding !== viewer.target.finding) {
      this.onPick(finding);
    } else {
      viewer.cursor = point;
      viewer.draw();
    }
  }

  onSideClick(side, event) {
    const { viewer } = this;
    if (!side.view || !viewer.scene) return;
    const point = side.pointAt(event);
    if (viewer.scene.geometry.contains(point)) viewer.goTo(point);
  }

  /** While a point is being placed, the next click on the large picture marks a missed lesion. */
  setPlacing(isPlacing) {
    this.isPlacing = isPlacing && Boolean(this.viewer.scene);
    byId("missed").ariaPressed = String(this.isPlacing);
    this.viewer.main.canvas.classList.toggle("placing", this.isPlacing);
    const prompt = this.isPlacing ? `Click on the missed ${this.viewer.scene.label.name}. Escape cancels.` : "";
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
    const { scene, axis, cursor, windowing, outlines, layer } = this.viewer;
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
    Object.assign(byId("slice"), { max: geometry.shape[axis], value: geometry.sliceNumber(axis, cursor[axis]) });
    byId("slice").disabled = geometry.shape[axis] === 1;
    byId("outline").ariaPressed = String(outlines);
    windowing.render();
    this.renderLegend(scene);
    if (map) this.renderColourBar(map);
    byId("bar").hidden = !map;
  }

  renderLegend({ mask }) {
    const entries = Object.entries(OUTLINES)
      .filter(([name]) => mask || name !== "other labels")
      .reverse();
    byId("outline-legend").replaceChildren(
      ...[...entries, ["missed", { colour: POINT_COLOUR }]].map(([name, outline]) => {
        const swatch = element("i");
        Object.assign(swatch.style, { color: outline.colour, borderStyle: outline.dashed ? "dotted" : "solid" });
        return element("span", {}, swatch, name);
      }),
    );
  }

  renderColourBar({ kind, top }) {
    const [start, canvas, end] = byId("bar").children;
    const bytes = Uint8ClampedArray.from(this.viewer.colours[kind].flatMap(colour => [...colour, 255]));
    canvas.getContext("2d").putImageData(new ImageData(bytes, canvas.width, 1), 0, 0);
    start.textContent = `${kind} 0`;
    end.textContent = Number(top.toFixed(2));
  }
}
