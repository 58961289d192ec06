// The pictures: what they show, and how the reader moves through them.
// Takes from dom.js, pictures.js, scene.js, slice_view.js and windowing.js.
"use strict";

const FIELD_VOXELS = 110; // what is shown around a small finding, along the finest axis
const FIELD_PER_EXTENT = 1.5;
const ZOOM_STEP = 1.25;
const MIN_FIELD_VOXELS = 8;
const SIDE_VIEW_ZOOM = 1.6;
const MIN_MILLISECONDS_SEEN = 150;
const MESSAGE_MILLISECONDS = 4000;
const MAX_PREFETCHED_VOXELS = 2 ** 24; // a larger image would slow the reader's present case down

/**
 * Shows a finding, or a case without one. `cursor` is the point that the slices pass through; `centre` and `field`
 * are those of the View. `isSeen` is true only once the pictures of what was last asked for have been on the screen.
 */
class Viewer {
  /**
   * @param {Pick<ReviewData, "colours" | "channel">} data
   * @param {ViewerHost} host
   */
  constructor(data, host) {
    this.host = host;
    this.colours = data.colours;
    this.channelNumber = data.channel;
    this.cache = new VolumeCache();
    this.layer = 0;
    this.outlines = true;
    this.smooth = true;
    this.zoom = 1;
    /** @type {Target | null} */
    this.target = null;
    /** @type {Scene | null} */
    this.scene = null;
    /** @type {Point | null} */
    this.focus = null;
    /** @type {Point | null} */
    this.cursor = null;
    this.axis = 0;
    this.centre = [0, 0, 0];
    this.field = 0;
    this.latestRequest = 0;
    this.isSeen = false;
    this.messageTimer = 0;
    this.main = new SliceView(byId("main-view"));
    this.sides = [...byId("side-views").querySelectorAll("canvas")].map(canvas => new SliceView(canvas));
    this.windowing = new Windowing(() => this.draw());
    new ResizeObserver(() => this.draw()).observe(byId("views"));
  }

  /** The selected finding, if there is one. */
  get finding() {
    return this.target?.finding ?? null;
  }

  /**
   * Show a target, or nothing. The old pictures go at once, so that they never stand under the new name.
   * @param {Target | null} target
   */
  show(target) {
    const isSameScan = target?.scan === this.target?.scan;
    const isSameTarget = isSameScan && target?.label === this.target?.label && target?.finding === this.target?.finding;
    if (isSameTarget) return this.draw();
    this.target = target;
    this.scene = null;
    this.focus = null;
    if (!isSameScan) {
      this.axis = target?.scan.geometry.acquiredAxis ?? 0;
      this.cursor = null;
    }
    for (const view of [this.main, ...this.sides]) view.clear();
    this.load();
  }

  /**
   * @param {Target} target
   * @returns {SceneSource}
   */
  volumesOf({ scan, label }) {
    const channel = scan.channels.find(({ number }) => number === this.channelNumber) ?? scan.channels[0];
    return { scan, label, channel, map: label.maps[this.layer - 1] };
  }

  /**
   * Start to load what the reader will probably ask for next. A failure is reported if she does.
   * @param {Target} target
   */
  prefetch(target) {
    const voxels = target.scan.geometry.shape.reduce((product, size) => product * size);
    if (voxels <= MAX_PREFETCHED_VOXELS) Scene.load(this.cache, this.volumesOf(target)).catch(() => {});
  }

  async load() {
    const request = ++this.latestRequest;
    const { target, finding } = this;
    this.setSeen(false);
    if (!target) return this.say("");
    this.say(this.cursor ? "" : "Loading…", { lasting: true });
    let scene;
    try {
      scene = await Scene.load(this.cache, this.volumesOf(target));
    } catch (error) {
      if (request !== this.latestRequest) return;
      this.say(messageOf(error), { lasting: true });
      return this.host.onError();
    }
    if (request !== this.latestRequest) return;
    const isNewTarget = !this.scene;
    this.scene = scene;
    this.say("");
    if (isNewTarget) this.focus = finding && scene.focusOf(finding, this.axis);
    const acquired = scene.geometry.acquiredAxis;
    this.windowing.fit(scene, finding && scene.intensityRange(finding, acquired, required(this.focus)[acquired]));
    if (isNewTarget) this.recentre();
    else this.draw();
    this.host.onLoaded();
    requestAnimationFrame(() =>
      setTimeout(() => {
        if (request === this.latestRequest) this.setSeen(true);
      }, MIN_MILLISECONDS_SEEN),
    );
  }

  /** @param {boolean} isSeen */
  setSeen(isSeen) {
    this.isSeen = isSeen;
    byId("views").ariaBusy = String(!isSeen);
  }

  /**
   * Show a message over the picture, for a moment or until the next one.
   * @param {string} text
   */
  say(text, { lasting = false } = {}) {
    clearTimeout(this.messageTimer);
    byId("message").textContent = text;
    if (text && !lasting) this.messageTimer = setTimeout(() => this.say(""), MESSAGE_MILLISECONDS);
  }

  /** Go to the selected finding, with all of it in view. Without one, show the whole slice. */
  recentre() {
    if (!this.scene) return;
    const { finding } = this;
    const { geometry } = this.scene;
    if (!finding) {
      this.cursor ??= geometry.middle;
      return this.showWhole();
    }
    const { low, high } = this.scene.boxOf(finding);
    const within = axesWithin(this.axis);
    const extent = Math.max(...within.map(axis => (high[axis] - low[axis] + 1) * geometry.spacing[axis]));
    const usual = Math.min(FIELD_VOXELS * this.finestSpacing(), this.main.wholeField(geometry, this.axis));
    this.cursor = [...required(this.focus)];
    this.field = Math.min(
      Math.max(usual / this.zoom, FIELD_PER_EXTENT * extent),
      this.main.wholeField(geometry, this.axis),
    );
    this.centre = low.map((start, axis) => (start + high[axis] + 1) / 2);
    this.keepWithinImage();
    this.draw();
  }

  finestSpacing() {
    const { spacing } = required(this.scene).geometry;
    return Math.min(...axesWithin(this.axis).map(axis => spacing[axis]));
  }

  /** Move the centre so that no more of the canvas than necessary lies beyond the image. */
  keepWithinImage() {
    const { shape, spacing } = required(this.scene).geometry;
    const { clientWidth, clientHeight } = this.main.canvas;
    const [down, across] = axesWithin(this.axis);
    const perPixel = this.field / Math.min(clientWidth, clientHeight);
    for (const [axis, pixels] of [
      [down, clientHeight],
      [across, clientWidth],
    ]) {
      const half = Math.min((pixels * perPixel) / spacing[axis], shape[axis]) / 2;
      this.centre[axis] = clamp(this.centre[axis], half, shape[axis] - half);
    }
  }

  showWhole() {
    if (!this.scene) return;
    this.centre = this.scene.geometry.shape.map(size => size / 2);
    this.field = this.main.wholeField(this.scene.geometry, this.axis);
    this.draw();
  }

  /**
   * Go to a point. One from a file that was edited may lie outside the image.
   * @param {Point} point
   */
  goTo(point) {
    if (!this.scene) return;
    if (!this.scene.geometry.contains(point)) return this.say("That point lies outside the image.");
    this.cursor = [...point];
    this.centre = point.map(index => index + 0.5);
    this.keepWithinImage();
    this.draw();
  }

  /** @param {number} index */
  setSlice(index) {
    if (!this.scene) return;
    required(this.cursor)[this.axis] = clamp(index, 0, this.scene.geometry.shape[this.axis] - 1);
    this.draw();
  }

  /** @param {number} steps */
  stepSlice(steps) {
    if (this.scene) this.setSlice(required(this.cursor)[this.axis] + steps);
  }

  /**
   * Zoom by so many steps, keeping a point where it is. The next findings are shown at this zoom too.
   * @param {number} steps
   */
  zoomBy(steps, fixedPoint = this.cursor) {
    if (!this.scene || !fixedPoint) return;
    const finest = this.finestSpacing();
    const whole = this.main.wholeField(this.scene.geometry, this.axis);
    const field = Math.min(Math.max(this.field / ZOOM_STEP ** steps, MIN_FIELD_VOXELS * finest), whole);
    const shrink = field / this.field;
    this.centre = this.centre.map((value, axis) => value + (fixedPoint[axis] + 0.5 - value) * (1 - shrink));
    this.field = field;
    this.zoom = Math.min(FIELD_VOXELS * finest, whole) / field;
    this.keepWithinImage();
    this.draw();
  }

  /**
   * Move the picture by so many pixels.
   * @param {number} right
   * @param {number} down
   */
  pan(right, down) {
    const [downAxis, acrossAxis] = axesWithin(this.axis);
    this.centre[downAxis] -= down / this.main.rowHeight;
    this.centre[acrossAxis] -= right / this.main.columnWidth;
    this.keepWithinImage();
    this.draw();
  }

  /** @param {number} axis */
  setPlane(axis) {
    if (!this.scene) return;
    this.axis = axis;
    this.field = Math.min(this.field, this.main.wholeField(this.scene.geometry, axis));
    const cursor = required(this.cursor);
    if (this.finding && this.scene.findingAt(cursor) === this.finding) this.recentre();
    else this.goTo(cursor);
  }

  /** @param {number} number */
  setChannel(number) {
    this.channelNumber = number;
    this.load();
  }

  /**
   * Layer 0 is the image alone, and the others lay one of the label's maps over it.
   * @param {number} layer
   */
  setLayer(layer) {
    if (!this.scene || layer > this.scene.label.maps.length) return;
    this.layer = layer;
    this.load();
  }

  /** @param {"outlines" | "smooth"} setting */
  toggle(setting) {
    this[setting] = !this[setting];
    this.draw();
  }

  /** Whether any voxel of the selected finding is in the large picture. */
  get showsFinding() {
    const { rows, columns } = this.main;
    const index = required(this.cursor)[this.axis];
    let shows = false;
    required(this.scene).visitSlice(required(this.finding), this.axis, index, (row, column) => {
      shows ||= row >= rows[0] && row < rows[1] && column >= columns[0] && column < columns[1];
    });
    return shows;
  }

  draw() {
    if (!this.scene) return;
    const { scene, axis, main } = this;
    const { geometry } = scene;
    const { selectedOutline = "selected" } = this.host;
    /** @type {ViewStyle} */
    const style = {
      window: this.windowing.window,
      colours: this.colours,
      smooth: this.smooth,
      outlines: this.outlines,
      finding: this.finding,
      outlineOf: finding => (finding === this.finding ? selectedOutline : this.host.outlineOf(finding)),
      points: this.host.pointsOf(scene.scan).map(row => geometry.pointOf(row.voxel)),
    };
    const view = { axis, index: required(this.cursor)[axis], centre: this.centre, field: this.field };
    main.draw(scene, view, style);
    this.annotate(view, geometry);
    this.drawSideViews(scene, view, style);
    this.host.onDrawn();
  }

  /**
   * Name the slice and the sides of the large picture, and give its scale.
   * @param {View} view
   * @param {Geometry} geometry
   */
  annotate({ axis, index }, geometry) {
    const { main } = this;
    const tilt = Math.round(geometry.tilt(axis));
    const lines = [];
    if (geometry.shape[axis] > 1) {
      lines.push(`${geometry.planeName(axis)} ${geometry.sliceNumber(axis, index)}/${geometry.shape[axis]}`);
    }
    if (tilt) lines.push(`${tilt}° oblique`);
    main.drawCaption(...lines);
    main.drawSides(geometry.sides(axis));
    if (geometry.affine) main.drawRuler();
  }

  /**
   * Beside the large picture stand the other two planes, or the neighbours of a thick slice, and the whole slice.
   * @param {Scene} scene
   * @param {View} view
   * @param {ViewStyle} style
   */
  drawSideViews(scene, view, style) {
    const cursor = required(this.cursor);
    const { geometry } = scene;
    const [first, second, overview] = this.sides;
    const field = this.field / SIDE_VIEW_ZOOM;
    const centre = cursor.map(index => index + 0.5);
    const others =
      geometry.reformatsWell || view.axis !== geometry.acquiredAxis
        ? axesWithin(view.axis).map(axis => ({ axis, index: cursor[axis], centre, field }))
        : [-1, 1].map(step => ({ ...view, index: view.index + step }));
    [first, second].forEach((side, position) => {
      const { axis, index } = others[position];
      side.draw(scene, others[position], style);
      if (!side.view) return;
      const name = axis === view.axis ? "slice" : geometry.planeName(axis).slice(0, 3);
      side.drawCaption(`${name} ${geometry.sliceNumber(axis, index)}`);
      side.drawSides(geometry.sides(axis));
    });

    const whole = {
      ...view,
      centre: geometry.shape.map(size => size / 2),
      field: overview.wholeField(geometry, view.axis),
    };
    /** @type {ViewStyle["outlineOf"]} */
    const outlineOf = finding => (finding === style.finding ? style.outlineOf(finding) : null);
    overview.draw(scene, whole, { ...style, outlineOf });
    overview.drawFrameOf(this.main);
    overview.drawSides(geometry.sides(view.axis));
  }
}
