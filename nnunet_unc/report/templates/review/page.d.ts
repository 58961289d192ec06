// The types of the review page's scripts, beside viewer/shared.d.ts. Only tsc reads this file.
// Object types need a name here: the scripts pass through Jinja, which takes two opening braces for its own.

interface Window {
  page: Page;
}

/** The elements of page.html and help.html that the scripts look up. */
type ElementsById = SharedElements &
  Record<ButtonId, HTMLButtonElement> &
  Record<InputId, HTMLInputElement> &
  Record<"kind" | "label" | "rank-by", HTMLSelectElement> &
  Record<"help" | "rebuilt", HTMLDialogElement> &
  Record<"cases" | "findings", HTMLTableElement> &
  Record<PlainId, HTMLElement>;
type ButtonId =
  | ("accept" | "reject" | "undo" | "clear" | "previous" | "next" | "decide-group" | "checked" | "unusable")
  | ViewerButtonId
  | ("save" | "load" | "save-strays" | "forget-strays" | "save-before-reload" | "reload" | "show-help");
type InputId =
  | ("reader" | "file" | "note" | "case-note")
  | ("search" | "only-undecided" | "min-voxels" | "max-voxels" | "min-real" | "max-real");
type PlainId =
  | ("data" | "tally" | "no-storage" | "strays" | "all-progress" | "case-name" | "reasons" | "volumes" | "points")
  | ("heading" | "facts" | "case-progress" | "shown");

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

// Pictures

type ViewedLabel = ReviewData.Label & Pick<LabelVolumes, "outlined">;
