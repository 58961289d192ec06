// Draws one slice of a scene on one canvas. Takes from dom.js, pictures.js and scene.js.
"use strict";

/**
 * The outlines, from the lowest to the uppermost. Their colours differ also for readers who confuse red and green.
 * @type {Record<OutlineName, Outline>}
 */
const OUTLINES = {
  "other labels": { colour: "#b8b8b8", width: 1 },
  reference: { colour: "#56b4e9", width: 2 },
  prediction: { colour: "#ff9f1c", width: 2, dashed: true },
  rejected: { colour: "#e8590c", width: 1, dashed: true },
  candidate: { colour: "#f78fe0", width: 1 },
  "in mask": { colour: "#56b4e9", width: 1 },
  selected: { colour: "#ffd23f", width: 2 },
};
const POINT_COLOUR = "#2ee6a6";
const SMALL_FINDING_PIXELS = 22;
const MAP_OPACITY = 0.6;

/** A canvas that shows a view. `view` is null while it shows no slice. Lengths on the canvas are in CSS pixels. */
class SliceView {
  /** @param {HTMLCanvasElement} canvas */
  constructor(canvas) {
    this.canvas = canvas;
    this.context = contextOf(canvas);
    /** @type {View | null} */
    this.view = null;
    this.width = 0;
    this.height = 0;
    this.scale = 0;
    this.rowHeight = 0;
    this.columnWidth = 0;
    this.top = 0;
    this.left = 0;
    this.rows = [0, 0];
    this.columns = [0, 0];
  }

  clear() {
    const { canvas } = this;
    const ratio = devicePixelRatio;
    this.view = null;
    this.width = canvas.clientWidth;
    this.height = canvas.clientHeight;
    canvas.width = Math.round(this.width * ratio);
    canvas.height = Math.round(this.height * ratio);
    this.context.scale(ratio, ratio);
  }

  /**
   * The field at which the whole slice across `axis` just fits.
   * @param {Geometry} geometry
   * @param {number} axis
   */
  wholeField({ shape, spacing }, axis) {
    const [height, width] = axesWithin(axis).map(other => shape[other] * spacing[other]);
    const { clientWidth, clientHeight } = this.canvas;
    return Math.max(height / clientHeight, width / clientWidth) * Math.min(clientWidth, clientHeight);
  }

  /**
   * @param {Scene} scene
   * @param {View} view
   * @param {ViewStyle} style
   */
  draw(scene, view, style) {
    this.clear();
    this.layOut(scene.geometry, view);
    if (view.index < 0 || view.index >= scene.geometry.shape[view.axis]) return;
    this.view = view;
    if (this.rows[0] >= this.rows[1] || this.columns[0] >= this.columns[1]) return;
    this.drawImage(scene, style);
    if (scene.map) this.drawMap(scene.map.volume, style.colours[scene.map.kind]);
    if (!style.outlines) return;
    this.drawOutlines(scene, style);
    if (style.finding) this.drawPointer(scene.boxOf(style.finding));
    style.points.forEach((point, index) => this.drawPoint(point, index + 1));
  }

  /**
   * Work out the size of a voxel on the canvas, the image's corner, and which rows and columns are visible.
   * @param {Geometry} geometry
   * @param {View} view
   */
  layOut({ shape, spacing }, { axis, centre, field }) {
    const [down, across] = axesWithin(axis);
    this.scale = Math.min(this.width, this.height) / field;
    this.rowHeight = spacing[down] * this.scale;
    this.columnWidth = spacing[across] * this.scale;
    this.top = this.height / 2 - centre[down] * this.rowHeight;
    this.left = this.width / 2 - centre[across] * this.columnWidth;
    /** @type {(start: number, extent: number, step: number, size: number) => Interval} */
    const visible = (start, extent, step, size) =>
      [Math.floor(-start / step) - 1, Math.ceil((extent - start) / step) + 1].map(index => clamp(index, 0, size));
    this.rows = visible(this.top, this.height, this.rowHeight, shape[down]);
    this.columns = visible(this.left, this.width, this.columnWidth, shape[across]);
  }

  /** @param {number} column */
  x(column) {
    return this.left + column * this.columnWidth;
  }

  /** @param {number} row */
  y(row) {
    return this.top + row * this.rowHeight;
  }

  /**
   * Return the point under a mouse event, which may lie outside the image.
   * @param {MouseEvent} event
   */
  pointAt({ clientX, clientY }) {
    const { left, top } = this.canvas.getBoundingClientRect();
    const row = Math.floor((clientY - top - this.top) / this.rowHeight);
    const column = Math.floor((clientX - left - this.left) / this.columnWidth);
    const { axis, index } = required(this.view);
    return pointIn(axis, index, row, column);
  }

  /**
   * Draw the visible voxels, whose RGBA bytes `colour(bytes, at, row, column)` sets. Tiny ones are sampled.
   * @param {(bytes: Uint8ClampedArray, at: number, row: number, column: number) => void} colour
   * @param {boolean} smooth
   */
  drawVoxels(colour, smooth) {
    const [firstRow, endRow] = this.rows;
    const [firstColumn, endColumn] = this.columns;
    const step = Math.max(1, Math.floor(1 / (Math.max(this.rowHeight, this.columnWidth) * devicePixelRatio)));
    const height = Math.ceil((endRow - firstRow) / step);
    const width = Math.ceil((endColumn - firstColumn) / step);
    const pixels = new ImageData(width, height);
    const bytes = pixels.data;
    let at = 0;
    for (let row = firstRow; row < endRow; row += step) {
      for (let column = firstColumn; column < endColumn; column += step, at += 4) colour(bytes, at, row, column);
    }
    const source = element("canvas", { width, height });
    contextOf(source).putImageData(pixels, 0, 0);
    this.context.imageSmoothingEnabled = smooth;
    const shownWidth = width * step * this.columnWidth;
    const shownHeight = height * step * this.rowHeight;
    this.context.drawImage(source, this.x(firstColumn), this.y(firstRow), shownWidth, shownHeight);
  }

  /**
   * @param {Scene} scene
   * @param {ViewStyle} style
   */
  drawImage({ planes }, { window: [black, white], smooth }) {
    const { axis, index } = required(this.view);
    /** @type {SliceLookup[]} */
    const [red, green, blue] = planes.map(plane => {
      const storedAt = plane.volume.slice(axis, index);
      const gain = 255 / (white - black);
      return (row, column) => (plane.offset + plane.step * storedAt(row, column) - black) * gain;
    });
    this.drawVoxels((bytes, at, row, column) => {
      bytes[at] = red(row, column);
      bytes[at + 1] = green ? green(row, column) : bytes[at];
      bytes[at + 2] = blue ? blue(row, column) : bytes[at];
      bytes[at + 3] = 255;
    }, smooth);
  }

  /**
   * A map lets the image shine through, and fades out towards 0.
   * @param {Volume} map
   * @param {number[][]} colours
   */
  drawMap(map, colours) {
    const { axis, index } = required(this.view);
    const storedAt = map.slice(axis, index);
    this.drawVoxels((bytes, at, row, column) => {
      const stored = storedAt(row, column);
      if (!stored) return;
      bytes.set(colours[stored], at);
      bytes[at + 3] = 255 * MAP_OPACITY * Math.min(stored / 25, 1);
    }, false);
  }

  /**
   * @param {Scene} scene
   * @param {ViewStyle} style
   */
  drawOutlines(scene, { outlineOf }) {
    const { numbers, mask, label } = scene;
    const { axis, index } = required(this.view);
    const paths = Object.fromEntries(Object.keys(OUTLINES).map(name => [name, new Path2D()]));
    if (mask)
      this.trace(mask.slice(axis, index), value => (label.values.includes(value) ? null : "other labels"), paths);
    for (const { volume, outline } of scene.outlined) this.trace(volume.slice(axis, index), () => outline, paths);
    this.trace(numbers.slice(axis, index), value => outlineOf(required(scene.findingOf(value))), paths);
    for (const [name, { colour, width, dashed }] of Object.entries(OUTLINES)) {
      this.context.setLineDash(dashed ? [3, 3] : []);
      this.setStroke(colour, width);
      this.context.stroke(paths[name]);
    }
  }

  /**
   * Add the borders of each number's voxels to the path that `outlineOf(number)` names. The lines lie wholly outside
   * those voxels, so that even a single one stays visible.
   * @param {SliceLookup} numberAt
   * @param {(number: number) => OutlineName | null} outlineOf
   * @param {Record<string, Path2D>} paths
   */
  trace(numberAt, outlineOf, paths) {
    for (let row = this.rows[0]; row < this.rows[1]; row++) {
      for (let column = this.columns[0]; column < this.columns[1]; column++) {
        const number = numberAt(row, column);
        if (!number) continue;
        const above = numberAt(row - 1, column) !== number;
        const below = numberAt(row + 1, column) !== number;
        const before = numberAt(row, column - 1) !== number;
        const after = numberAt(row, column + 1) !== number;
        const name = (above || below || before || after) && outlineOf(number);
        if (!name) continue;
        const path = paths[name];
        const gap = OUTLINES[name].width / 2;
        const top = this.y(row) - (above ? gap : 0);
        const bottom = this.y(row + 1) + (below ? gap : 0);
        const left = this.x(column) - (before ? gap : 0);
        const right = this.x(column + 1) + (after ? gap : 0);
        if (above) addLine(path, left, top, right, top);
        if (below) addLine(path, left, bottom, right, bottom);
        if (before) addLine(path, left, top, left, bottom);
        if (after) addLine(path, right, top, right, bottom);
      }
    }
  }

  /**
   * Point at a finding that is small on the canvas with four ticks, which keep clear of it.
   * @param {Box} box
   */
  drawPointer({ low, high }) {
    const { axis, index } = required(this.view);
    const [down, across] = axesWithin(axis);
    const top = this.y(low[down]);
    const bottom = this.y(high[down] + 1);
    const left = this.x(low[across]);
    const right = this.x(high[across] + 1);
    const size = Math.max(bottom - top, right - left);
    if (index < low[axis] || index > high[axis] || size > SMALL_FINDING_PIXELS) return;
    const length = Math.min(this.width, this.height) / 45;
    this.drawTicks((left + right) / 2, (top + bottom) / 2, size / 2 + length, length, OUTLINES.selected.colour);
  }

  /**
   * @param {Point} point
   * @param {number} number
   */
  drawPoint(point, number) {
    const { axis, index } = required(this.view);
    const [down, across] = axesWithin(axis);
    if (point[axis] !== index) return;
    const x = this.x(point[across] + 0.5);
    const y = this.y(point[down] + 0.5);
    this.drawTicks(x, y, 6, 8, POINT_COLOUR);
    this.write(String(number), x + 13, y - 12, "center", POINT_COLOUR);
  }

  /**
   * @param {number} x
   * @param {number} y
   * @param {number} gap
   * @param {number} length
   * @param {string} colour
   */
  drawTicks(x, y, gap, length, colour) {
    const path = new Path2D();
    for (const [right, down] of [
      [1, 0],
      [-1, 0],
      [0, 1],
      [0, -1],
    ]) {
      addLine(path, x + right * gap, y + down * gap, x + right * (gap + length), y + down * (gap + length));
    }
    this.setStroke(colour, 2);
    this.context.stroke(path);
  }

  /**
   * @param {string} colour
   * @param {number} width
   */
  setStroke(colour, width) {
    this.context.strokeStyle = colour;
    this.context.lineWidth = width;
  }

  /**
   * Write lines into the upper left corner.
   * @param {string[]} lines
   */
  drawCaption(...lines) {
    lines.forEach((line, index) => this.write(line, 5, 11 + 16 * index, "left"));
  }

  /** @param {Sides | null} sides */
  drawSides(sides) {
    if (!sides) return;
    this.write(sides.left, 9, this.height / 2, "center");
    this.write(sides.right, this.width - 9, this.height / 2, "center");
    this.write(sides.top, this.width / 2, 11, "center");
    this.write(sides.bottom, this.width / 2, this.height - 9, "center");
  }

  /** Draw a ruler of a round number of millimetres. */
  drawRuler() {
    const millimetres = 10 ** Math.floor(Math.log10(this.width / 3 / this.scale));
    const right = this.width - 8;
    this.context.fillStyle = "#fff";
    this.context.fillRect(right - millimetres * this.scale, this.height - 9, millimetres * this.scale, 2);
    this.write(`${amount(millimetres)} mm`, right, this.height - 19, "right");
  }

  /**
   * Frame the part of the slice that another view shows.
   * @param {SliceView} other
   */
  drawFrameOf({ rows, columns }) {
    const left = this.x(columns[0]);
    const top = this.y(rows[0]);
    this.setStroke("#fff8", 1);
    this.context.strokeRect(left, top, this.x(columns[1]) - left, this.y(rows[1]) - top);
  }

  /**
   * @param {string} text
   * @param {number} x
   * @param {number} y
   * @param {CanvasTextAlign} textAlign
   */
  write(text, x, y, textAlign, colour = "#fff") {
    this.context.font = `${this.width < 300 ? 11 : 14}px system-ui, sans-serif`;
    this.context.textAlign = textAlign;
    this.context.textBaseline = "middle";
    this.context.fillStyle = colour;
    this.context.lineJoin = "round";
    this.setStroke("#000", 3);
    this.context.strokeText(text, x, y);
    this.context.fillText(text, x, y);
  }
}

/**
 * @param {Path2D} path
 * @param {number} fromX
 * @param {number} fromY
 * @param {number} toX
 * @param {number} toY
 */
function addLine(path, fromX, fromY, toX, toY) {
  path.moveTo(fromX, fromY);
  path.lineTo(toX, toY);
}
