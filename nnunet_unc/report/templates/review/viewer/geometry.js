// Where a case's voxels lie: on the screen, in the stored image, and in the patient. Takes from pictures.js.
"use strict";

const PLANE_NAMES = ["axial", "coronal", "sagittal"];
const PLANE_NAMES_WITHOUT_UNITS = ["xy", "xz", "yz"];
/** The side of the patient at the start and at the end of each shown axis, which is the radiological convention. */
const SIDES = [
  ["S", "I"],
  ["A", "P"],
  ["R", "L"],
];
const MIN_SLICES_TO_REFORMAT = 16;
const MAX_THICKNESS_TO_REFORMAT = 3;

/** A point is a voxel's index along the three shown axes. */
class Geometry {
  /** @param {ReviewData.Geometry} geometry */
  constructor(geometry) {
    this.shape = geometry.shape;
    this.spacing = geometry.spacing;
    this.axes = geometry.axes;
    this.flips = geometry.flips;
    this.affine = geometry.affine;
    this.acquiredAxis = geometry.acquiredAxis;
  }

  /** @param {number} axis */
  planeName(axis) {
    return (this.affine ? PLANE_NAMES : PLANE_NAMES_WITHOUT_UNITS)[axis];
  }

  /** The axes that slices can be shown across. A 2D image has one. */
  get planes() {
    return this.shape.includes(1) ? [this.acquiredAxis] : [0, 1, 2];
  }

  /** Whether the other two planes show anatomy, and not just a few stripes. */
  get reformatsWell() {
    const thickness = Math.max(...this.spacing) / Math.min(...this.spacing);
    return Math.min(...this.shape) >= MIN_SLICES_TO_REFORMAT && thickness <= MAX_THICKNESS_TO_REFORMAT;
  }

  /**
   * The letters at the edges of a slice, or null for an image that has no place in the patient.
   * @param {number} axis
   */
  sides(axis) {
    const [[top, bottom], [left, right]] = axesWithin(axis).map(other => SIDES[other]);
    return this.affine && { top, bottom, left, right };
  }

  /**
   * The angle in degrees between the slices across `axis` and the plane that they are named after.
   * @param {number} axis
   */
  tilt(axis) {
    if (!this.affine) return 0;
    const direction = this.affine.map(row => row[this.axes[axis]]);
    return (Math.acos(Math.min(Math.abs(direction[2 - axis]) / Math.hypot(...direction), 1)) * 180) / Math.PI;
  }

  /**
   * A slice's number in the stored image, from 1, as other viewers count it.
   * @param {number} axis
   * @param {number} index
   */
  sliceNumber(axis, index) {
    return this.flips[axis] ? this.shape[axis] - index : index + 1;
  }

  /**
   * @param {number} axis
   * @param {number} number
   */
  sliceIndex(axis, number) {
    return this.flips[axis] ? this.shape[axis] - number : number - 1;
  }

  /**
   * A point's voxel (x, y, z) in the stored image, from 1, which is ITK-SNAP's cursor.
   * @param {Point} point
   */
  voxelOf(point) {
    return [2, 1, 0].map(stored => this.axes.indexOf(stored)).map(axis => this.sliceNumber(axis, point[axis]));
  }

  /** @param {Voxel} voxel */
  pointOf(voxel) {
    return this.axes.map((stored, axis) => this.sliceIndex(axis, voxel[2 - stored]));
  }

  /**
   * The RAS millimetres of a stored voxel, or null for an image without units.
   * @param {Voxel} voxel
   */
  positionOf([x, y, z]) {
    return this.affine && this.affine.map(row => row[0] * (z - 1) + row[1] * (y - 1) + row[2] * (x - 1) + row[3]);
  }

  /** @param {Point} point */
  contains(point) {
    return point.every((index, axis) => index >= 0 && index < this.shape[axis]);
  }

  get middle() {
    return this.shape.map(size => Math.floor(size / 2));
  }
}
