// The types of the scripts that the review page and the audit page share: viewer/, dom.js, keys.js and panes/table.js.
// Each page declares its own `Scan`, `Finding`, `ViewedLabel`, `ElementsById` and `ButtonId`. Only tsc reads this file.

/** The elements that those scripts look up. "question" and "missed" are needed only by a page that uses them. */
type SharedElements = Record<ViewerButtonId, HTMLButtonElement> &
  Record<"slice" | "level" | "width", HTMLInputElement> &
  Record<"channel" | "layer" | "plane" | "preset", HTMLSelectElement> &
  Record<"question", HTMLDialogElement> &
  Record<"main-view", HTMLCanvasElement> &
  Record<"views" | "side-views" | "message" | "outline-legend" | "bar", HTMLElement>;
type ViewerButtonId = "zoom-in" | "zoom-out" | "whole" | "recentre" | "outline" | "missed";

/** In `keys`, "Ctrl+z" stands also for the Mac's Command key. */
interface Command {
  run: () => void;
  button?: ButtonId;
  keys?: string[];
  /** Ignore the second click of a double click, and a key that is held down. */
  once?: boolean;
}

// Lists

type SortValue = string | number | null;

interface Order<T> {
  valueOf: (row: T) => SortValue;
  descending: boolean;
}

interface Column<T> {
  title: string;
  hint?: string;
  valueOf: (row: T) => SortValue;
  textOf: (row: T) => string;
  /** How a first click sorts it. */
  descending?: boolean;
}

interface TableHost<T> {
  /** Gets null for the return to the ranking. */
  onSort: (order: Order<T> | null) => void;
  onChoose: (row: T) => void;
  classOf: (row: T) => string;
}

// Pictures

/** Indices along the three shown axes. */
type Point = number[];
/** (x, y, z) in the stored image, from 1. */
type Voxel = number[];
/** A lower and an upper end. */
type Interval = number[];
/** Both corners belong to the box. */
type Box = { low: Point; high: Point };
type Sides = { top: string; bottom: string; left: string; right: string };
type SliceLookup = (row: number, column: number) => number;
type Loaded<Description> = Description & { volume: Volume };
type OutlineName = "other labels" | "reference" | "prediction" | "rejected" | "candidate" | "in mask" | "selected";
type LegendName = OutlineName | "missed";
type Outline = { colour: string; width: number; dashed?: boolean };

/** What the viewer reads of a label. */
interface LabelVolumes extends Pick<ReviewData.Label, "name" | "values" | "numbers" | "maps"> {
  /** Masks that are outlined beside the findings. Unlike those, they may overlap. */
  outlined?: OutlinedMask[];
}

interface OutlinedMask extends ReviewData.Volume {
  outline: OutlineName;
}

/** What the viewer is asked to show. */
interface Target {
  scan: Scan;
  label: ViewedLabel;
  finding: Finding | null;
}

/** What a scene is loaded from. */
interface SceneSource {
  scan: Scan;
  label: ViewedLabel;
  channel: ReviewData.Channel;
  map: ReviewData.Map | undefined;
}

interface SceneVolumes {
  /** The label's findings. */
  numbers: Volume;
  /** The whole label map, if there are other labels. */
  mask: Volume | null;
  outlined: Loaded<OutlinedMask>[];
  /** The probability or the uncertainty, if one is shown. */
  map: Loaded<ReviewData.Map> | undefined;
  /** The image, as one volume or as red, green and blue. */
  planes: Loaded<ReviewData.Plane>[];
}

/** The slice `index` across `axis`, and the part of it that a canvas shows. */
interface View {
  axis: number;
  index: number;
  /** The point in the middle of the canvas, in voxels from the image's corner. */
  centre: Point;
  /** The length that the canvas's shorter side spans, in the spacing's unit. */
  field: number;
}

interface ViewStyle {
  window: Interval;
  colours: ReviewData["colours"];
  /** Whether to interpolate the image. */
  smooth: boolean;
  outlines: boolean;
  /** The selected one. */
  finding: Finding | null;
  outlineOf: (finding: Finding) => OutlineName | null;
  /** The missed lesions. */
  points: Point[];
}

interface ViewerHost {
  outlineOf: (finding: Finding) => OutlineName | null;
  /** The outline of the selected finding, "selected" unless it is given. */
  selectedOutline?: OutlineName | null;
  pointsOf: (scan: Scan) => { voxel: Voxel }[];
  onLoaded: () => void;
  onDrawn: () => void;
  onError: () => void;
}

interface ControlsHost {
  /** The entries of the legend, by default those of the review page. */
  legend?: LegendName[];
  /** A click on a finding. */
  onPick: (finding: Finding) => void;
  /** A click that marks a missed lesion. */
  onPoint: (point: Point) => void;
}

/** A press of the mouse that has not ended, and where the pointer last was. */
interface Drag {
  x: number;
  y: number;
  hasMoved: boolean;
  setsWindow: boolean;
}
