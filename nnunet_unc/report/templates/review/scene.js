// The loaded volumes of one case, channel and label, and where its findings are. Takes from pictures.js and geometry.js.
"use strict";

const boxesByVolume = new WeakMap();

/** Return for each number in a volume its box as {low, high}, where both corners belong to the box. */
function boxesOf(numbers) {
  if (boxesByVolume.has(numbers)) return boxesByVolume.get(numbers);
  const boxes = new Map();
  const { voxels, origin, shape, strides } = numbers;
  for (let at = 0; at < voxels.length; at++) {
    if (!voxels[at]) continue;
    if (!boxes.has(voxels[at])) boxes.set(voxels[at], { low: [Infinity, Infinity, Infinity], high: [0, 0, 0] });
    const { low, high } = boxes.get(voxels[at]);
    for (let axis = 0; axis < 3; axis++) {
      const index = origin[axis] + (Math.floor(at / strides[axis]) % shape[axis]);
      low[axis] = Math.min(low[axis], index);
      high[axis] = Math.max(high[axis], index);
    }
  }
  boxesByVolume.set(numbers, boxes);
  return boxes;
}

/** Make the point in the slice `index` across `axis` that has this row and column. */
const pointIn = (axis, index, row, column) => [row, column].toSpliced(axis, 0, index);

/**
 * `planes` holds the image, as one volume or as red, green and blue; `numbers` the label's findings; `mask` the whole
 * label map if there are other labels; and `map` the probability or the uncertainty if one is shown.
 */
class Scene {
  static async load(cache, { scan, label, channel, map }) {
    const wanted = [label.numbers, scan.mask, map, ...channel.planes];
    const [numbers, mask, loadedMap, ...planes] = await Promise.all(wanted.map(volume => volume && cache.get(volume)));
    const geometry = new Geometry(scan.geometry);
    return Object.assign(new Scene(), { scan, label, channel, geometry, numbers, mask, map: loadedMap, planes });
  }

  boxOf(finding) {
    return boxesOf(this.numbers).get(finding.value);
  }

  /** Return the finding whose voxels hold this value in `numbers`, or undefined for 0. */
  findingOf(value) {
    return this.scan.findingsByLabel.get(this.label)[value - 1];
  }

  findingAt(point) {
    return this.findingOf(this.numbers.at(point));
  }

  /** Call `visit(row, column)` for each voxel that a finding has in the slice `index` across `axis`. */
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

  /** Return a point of the finding: in its largest section across `axis`, the one nearest to that section's centroid. */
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
    let nearest = { distance: Infinity };
    this.visitSlice(finding, axis, index, (row, column) => {
      const distance = Math.hypot(row - rows / area, column - columns / area);
      if (distance < nearest.distance) nearest = { distance, row, column };
    });
    return pointIn(axis, index, nearest.row, nearest.column);
  }

  /** Return the lowest and the highest intensity of a finding's voxels in one slice. */
  intensityRange(finding, axis, index) {
    let low = Infinity;
    let high = -Infinity;
    for (const plane of this.planes) {
      const storedAt = plane.slice(axis, index);
      this.visitSlice(finding, axis, index, (row, column) => {
        const intensity = plane.offset + plane.step * storedAt(row, column);
        low = Math.min(low, intensity);
        high = Math.max(high, intensity);
      });
    }
    return [low, high];
  }
}
