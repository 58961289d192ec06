// Loads the volumes that report/review/pictures.py wrote. Takes from dom.js.
"use strict";

const ARRAY_OF_BYTES_PER_VOXEL = { 1: Uint8Array, 2: Uint16Array, 4: Uint32Array };
const CACHE_BYTES = 2 ** 29;
const CACHE_VOLUMES = 64;
const VOLUMES_IN_A_SCENE = 8;

/**
 * Run a script of the pictures folder, and resolve to what it hands to its element's `receive`.
 * @param {string} name
 * @returns {Promise<ReviewData.Voxels | string>}
 */
function loadScript(name, query = "") {
  return new Promise((resolve, reject) => {
    const script = Object.assign(element("script", { src: `pictures/${name}.js${query}` }), { receive: resolve });
    script.onload = script.onerror = () => {
      script.remove();
      reject(new Error(`pictures/${name}.js is missing or damaged. Keep the whole pictures folder beside this page.`));
    };
    document.head.append(script);
  });
}

/** @param {string} base64 */
async function inflate(base64) {
  const text = atob(base64);
  const packed = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) packed[at] = text.charCodeAt(at);
  const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

/** Whole numbers within a box of `shape` at `origin`, and 0 outside it. Its axes are those that the page shows. */
class Volume {
  /** @param {ReviewData.Volume} description */
  constructor(description) {
    this.origin = description.origin;
    this.shape = description.shape;
    const [depth, height, width] = this.shape;
    this.strides = [height * width, width, 1];
    this.voxels = new ARRAY_OF_BYTES_PER_VOXEL[description.bytesPerVoxel](depth * height * width);
  }

  /** @param {ReviewData.Volume} description */
  static async load(description) {
    const volume = new Volume(description);
    const { voxels } = volume;
    const { bytesPerVoxel } = description;
    let start = 0;
    for (const name of description.files) {
      const content = /** @type {ReviewData.Voxels} */ (await loadScript(name));
      const bytes = await inflate(content.bytes);
      const count = bytes.length / bytesPerVoxel;
      voxels.set(bytes.subarray(0, count), start);
      for (let byte = 1; byte < bytesPerVoxel; byte++) {
        for (let at = 0; at < count; at++) voxels[start + at] |= bytes[byte * count + at] << (8 * byte);
      }
      start += count;
    }
    return volume;
  }

  /**
   * Return a function from a row and a column to the number there, in the slice `index` across `axis`.
   * @param {number} axis
   * @param {number} index
   * @returns {SliceLookup}
   */
  slice(axis, index) {
    const { origin, shape, strides, voxels } = this;
    const [down, across] = axesWithin(axis);
    if (index < origin[axis] || index >= origin[axis] + shape[axis]) return () => 0;
    const top = origin[down];
    const bottom = top + shape[down];
    const rowStride = strides[down];
    const left = origin[across];
    const right = left + shape[across];
    const columnStride = strides[across];
    const first = (index - origin[axis]) * strides[axis] - top * rowStride - left * columnStride;
    return (row, column) => {
      const inside = row >= top && row < bottom && column >= left && column < right;
      return inside ? voxels[first + row * rowStride + column * columnStride] : 0;
    };
  }

  /** @param {Point} point */
  at([depth, row, column]) {
    return this.slice(0, depth)(row, column);
  }
}

/**
 * The axes that run down and across a slice that lies across `axis`.
 * @param {number} axis
 */
const axesWithin = axis => [0, 1, 2].filter(other => other !== axis);

/** Keeps the volumes that were used last. */
class VolumeCache {
  constructor() {
    /** @type {Map<ReviewData.Volume, Promise<Volume>>} */
    this.loading = new Map();
  }

  /** @param {ReviewData.Volume} description */
  get(description) {
    const volume = this.loading.get(description) ?? Volume.load(description);
    this.loading.delete(description);
    this.loading.set(description, volume);
    volume.catch(() => this.loading.delete(description));
    /** @param {ReviewData.Volume} description */
    const bytesOf = ({ shape, bytesPerVoxel }) => shape[0] * shape[1] * shape[2] * bytesPerVoxel;
    const isFull = () => this.loading.size > CACHE_VOLUMES || sum([...this.loading.keys()], bytesOf) > CACHE_BYTES;
    while (isFull() && this.loading.size > VOLUMES_IN_A_SCENE) {
      const [oldest] = this.loading.keys();
      this.loading.delete(oldest);
    }
    return volume;
  }
}

/**
 * Resolve to whether the command has written another page into this folder. Missing pictures are reported elsewhere.
 * @param {string} build
 */
async function wasRebuilt(build) {
  return (await loadScript("build", `?${Date.now()}`).catch(() => build)) !== build;
}
