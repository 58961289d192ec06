// The loaded volumes of one case, channel and label, and where its findings are.
// Takes from dom.js, pictures.js and geometry.js.
"use strict";

/** @type {WeakMap<Volume, Map<number, Box>>} */
const boxesByVolume = new WeakMap();

/**
 * Return for each number in a volume its bounding box.
 * @param {Volume} numbers
 */
function boxesOf(numbers) {
  const known = boxesByVolume.get(numbers);
  if (known) return known;
  /** @type {Map<number, Box>} */
  const boxes = new Map();
  const { voxels, origin, shape, strides } = numbers;
  for (let at = 0; at < voxels.length; at++) {
    if (!voxels[at]) continue;
    if (!boxes.has(voxels[at])) boxes.set(voxels[at], { low: [Infinity, Infinity, Infinity], high: [0, 0, 0] });
    const { low, high } = required(boxes.get(voxels[at]));
    for (let axis = 0; axis < 3; axis++) {
      const index = origin[axis] + (Math.floor(at / strides[axis]) % shape[axis]);
      low[axis] = Math.min(low[axis], index);
      high[axis] = Math.max(high[axis], index);
    }
  }
  boxesByVolume.set(numbers, boxes);
  return boxes;
}

/**
 * Make the point in the slice `index` across `axis` that has this row and column.
 * @type {(axis: number, index: number, row: number, column: number) => Point}
 */
const pointIn = (axis, index, row, column) => [row, column].toSpliced(axis, 0, index);

class Scene {
  /**
   * @param {SceneSource} source
   * @param {SceneVolumes} volumes
   */
  constructor({ scan, label, channel }, { numbers, mask, outlined, map, planes }) {
    this.scan = scan;
    this.label = label;
    this.channel = channel;
    this.geometry = new Geometry(scan.geometry);
    this.numbers = numbers;
    this.mask = mask;
    this.outlined = outlined;
    this.map = map;
    this.planes = planes;
  }

  /**
   * @param {VolumeCache} cache
   * @param {SceneSource} source
   */
  static async load(cache, source) {
    const { scan, label, channel } = source;
    /** @type {<T extends ReviewData.Volume>(description: T) => Promise<Loaded<T>>} */
    const loaded = async description => ({ ...description, volume: await cache.get(description) });
    const [numbers, mask, outlined, map, planes] = await Promise.all([
      cache.get(label.numbers),
      scan.mask && cache.get(scan.mask),
      Promise.all((label.outlined ?? []).map(loaded)),
      source.map && loaded(source.map),
      Promise.all(channel.planes.map(loaded)),
    ]);
    return new Scene(source, { numbers, mask, outlined, map, planes });
  }

  /** @param {Finding} finding */
  boxOf(finding) {
    return required(boxesOf(this.numbers).get(finding.value));
  }

  /**
   * Return the finding whose voxels hold this value in `numbers`, or undefined for 0.
   * @param {number} value
   * @returns {Finding | undefined}
   */
  findingOf(value) {
    return required(this.scan.findingsByLabel.get(this.label))[value - 1];
  }

  /** @param {Point} point */
  findingAt(point) {
    return this.findingOf(this.numbers.at(point));
  }

  /**
   * Call `visit(row, column)` for each voxel that a finding has in the slice `index` across `axis`.
   * @param {Finding} finding
   * @param {number} axis
   * @param {number} index
   * @param {(row: number, column: number) => void} visit
   */
  visitSlice(finding, axis, index, visit) {
    const { low, high } = this.boxOf(finding);
    const [down, across] = axesWithin(axis);
    const numberAt = this.numbers.slice(axis, index);
    for (let row = low[down]; row <= high[down]; row++) {
      for (let column = low[across]; column <= high[across]; column++) {
        if (numberAt(row, column) === finding.value) visit(row, column);
      }
    }
  }

  /**
   * Return a point of the finding: in its largest section across `axis`, the one nearest to that section's centroid.
   * @param {Finding} finding
   * @param {number} axis
   */
  focusOf(finding, axis) {
    const { low, high } = this.boxOf(finding);
    const middle = (low[axis] + high[axis]) / 2;
    const sections = [];
    for (let index = low[axis]; index <= high[axis]; index++) {
      const section = { index, area: 0, rows: 0, columns: 0 };
      this.visitSlice(finding, axis, index, (row, column) => {
        section.area++;
        section.rows += row;
        section.columns += column;
      });
      sections.push(section);
    }
    sections.sort((a, b) => b.area - a.area || Math.abs(a.index - middle) - Math.abs(b.index - middle));
    const { index, area, rows, columns } = sections[0];
    let nearest = { distance: Infinity, row: 0, column: 0 };
    this.visitSlice(finding, axis, index, (row, column) => {
      const distance = Math.hypot(row - rows / area, column - columns / area);
      if (distance < nearest.distance) nearest = { distance, row, column };
    });
    return pointIn(axis, index, nearest.row, nearest.column);
  }

  /**
   * Return the lowest and the highest intensity of a finding's voxels in one slice.
   * @param {Finding} finding
   * @param {number} axis
   * @param {number} index
   */
  intensityRange(finding, axis, index) {
    let low = Infinity;
    let high = -Infinity;
    for (const plane of this.planes) {
      const storedAt = plane.volume.slice(axis, index);
      this.visitSlice(finding, axis, index, (row, column) => {
        const intensity = plane.offset + plane.step * storedAt(row, column);
        low = Math.min(low, intensity);
        high = Math.max(high, intensity);
      });
    }
    return [low, high];
  }
}
