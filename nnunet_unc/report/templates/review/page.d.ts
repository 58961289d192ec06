// The types that the scripts share. Only tsc reads this file, so it adds nothing to the page.
// Object types need a name here: the scripts pass through Jinja, which takes two opening braces for its own.

interface Window {
  page: Page;
}

/** The elements of page.html and help.html that the scripts look up. */
type ElementsById = Record<ButtonId, HTMLButtonElement> &
  Record<InputId, HTMLInputElement> &
  Record<"channel" | "kind" | "label" | "layer" | "plane" | "preset" | "rank-by", HTMLSelectElement> &
  Record<"help" | "question" | "rebuilt", HTMLDialogElement> &
  Record<"cases" | "findings", HTMLTableElement> &
  Record<"main-view", HTMLCanvasElement> &
  Record<PlainId, HTMLElement>;
type ButtonId =
  | ("accept" | "reject" | "undo" | "clear" | "previous" | "next" | "decide-group" | "checked" | "unusable")
  | ("zoom-in" | "zoom-out" | "whole" | "recentre" | "outline" | "missed")
  | ("save" | "load" | "save-strays" | "forget-strays" | "save-before-reload" | "reload" | "show-help");
type InputId =
  | ("reader" | "file" | "note" | "case-note" | "slice" | "level" | "width")
  | ("search" | "only-undecided" | "min-voxels" | "max-voxels" | "min-real" | "max-real");
type PlainId =
  | ("data" | "tally" | "no-storage" | "strays" | "all-progress" | "case-name" | "reasons" | "volumes" | "points")
  | ("views" | "side-views" | "message" | "outline-legend" | "bar" | "heading" | "facts" | "case-progress" | "shown");

/** In `keys`, "Ctrl+z" stands also for the Mac's Command key. */
interface Command {
  run: () => void;
  button?: ButtonId;
  keys?: string[];
  /** Ignore the second click of a double click, and a key that is held down. */
  once?: boolean;
}

// Decisions

type FindingKind = ReviewData.FindingKind;
type SubjectKind = FindingKind | "case" | "missed";
type Verdict = "accept" | "reject" | "checked" | "unusable" | "";

/** What a row of decisions.csv is about: a finding, a whole case, or a point where a lesion was missed. */
interface Subject {
  case: string;
  label: string;
  kind: SubjectKind;
  /** 0 unless it is a finding. */
  number: number;
  check: string;
  /** Only a missed lesion has one. */
  voxel?: Voxel;
}

/** What the reader has said about a subject. */
interface Fields {
  decision: Verdict;
  note: string;
  reader: string;
  inGroup: boolean;
}

type Row = Subject & Fields;
type MissedRow = Row & { voxel: Voxel };

/** Null as `fields` removes a point. */
interface Change {
  subject: Subject;
  fields: Partial<Fields> | null;
}

/** A change that a file asks for, which sets all fields. */
interface LoadedChange extends Change {
  fields: Fields;
}

/** One step of the history. Undoing it leads to `place`. */
interface Step {
  title: string;
  place: { scan: Scan | null; finding: Finding | null };
  changes: Change[];
}

/** A line of decisions.csv by column. */
type Cells = Record<(typeof COLUMNS)[number], string>;

// The browser's storage

type StoredRow = [which: number | Voxel, decision: Verdict, note: string, reader: string, inGroup: number];
type StoredGroup = [name: string, label: string, kind: SubjectKind, check: string, rows: StoredRow[]];
type StoredResults = Record<string, { rows: StoredGroup[]; unsaved: boolean }>;

interface StoredPlace {
  scan?: string;
  finding?: string;
  rankBy?: RankBy;
  reader?: string;
}

// Lists

type RankBy = "volume" | "count";
type VolumeUnit = "ml" | "voxels";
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
type OutlineName = "other labels" | "rejected" | "candidate" | "in mask" | "selected";
type Outline = { colour: string; width: number; dashed?: boolean };

/** What the viewer is asked to show. */
interface Target {
  scan: Scan;
  label: ReviewData.Label;
  finding: Finding | null;
}

/** What a scene is loaded from. */
interface SceneSource {
  scan: Scan;
  label: ReviewData.Label;
  channel: ReviewData.Channel;
  map: ReviewData.Map | undefined;
}

interface SceneVolumes {
  /** The label's findings. */
  numbers: Volume;
  /** The whole label map, if there are other labels. */
  mask: Volume | null;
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
  outlineOf: (finding: Finding) => OutlineName;
  pointsOf: (scan: Scan) => MissedRow[];
  onLoaded: () => void;
  onDrawn: () => void;
  onError: () => void;
}

interface ControlsHost {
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
