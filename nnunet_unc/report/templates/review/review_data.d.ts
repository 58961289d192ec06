// The JSON that Python writes into the review page. Only tsc reads this file: change it together with the Python.

/** `review_files` in report/review/page.py. */
interface ReviewData {
  /** Names the result in the browser's storage. It stays the same when cases are added. */
  result: string;
  /** A hash of all other fields, which pictures/build.js also holds. */
  build: string;
  /** The format of decisions.csv. */
  format: number;
  /** The number of the channel that is shown first. */
  channel: number;
  /** In reading order. */
  cases: ReviewData.Case[];
  /** The coverage level of the calibration's intervals, by label name. */
  levels: Partial<Record<string, number>>;
  /** What is listed with each finding. */
  measures: ReviewData.Measure[];
  /** For each kind of map, 256 colours as red, green and blue. */
  colours: Record<ReviewData.MapKind, number[][]>;
}

declare namespace ReviewData {
  type FindingKind = "lesion" | "candidate";
  type MapKind = "probability" | "variance" | "entropy";

  /** A row of metrics/table.py. */
  interface Measure {
    name: string;
    title: string;
    definition: string;
    style: "number" | "fine" | "percent" | "count";
    unit: string;
  }

  /** `prepare_case` in report/review/case.py, and `_in_triage_order` in report/review/page.py. */
  interface Case {
    name: string;
    /** A code of the mask, a hyphen, and a code of the scan. See `checkFits`. */
    check: string;
    members: number;
    geometry: Geometry;
    channels: Channel[];
    labels: Label[];
    /** The whole label map, if there are several labels. */
    mask: Volume | null;
    /** The verdict of `triage`, which all cases have or none. */
    verdict: string | null;
    reasons: string[];
    confidence: number;
    /** The lowest of its labels, or null unless a calibration gave one to each. */
    expectedDice: number | null;
  }

  /** `shape` and `spacing` are as shown. `axes` and `flips` lead back to the stored voxels, and `affine` on to RAS. */
  interface Geometry {
    shape: number[];
    spacing: number[];
    axes: number[];
    flips: boolean[];
    /** Null, like `voxelMl`, for an image without units. */
    affine: number[][] | null;
    voxelMl: number | null;
    acquiredAxis: number;
  }

  interface Channel {
    number: number;
    name: string;
    /** One of grey values, or red, green and blue. */
    planes: Plane[];
  }

  interface Label {
    name: string;
    /** The values of the label map that make up this label or region. */
    values: number[];
    scores: Scores;
    findings: Record<FindingKind, FindingColumns>;
    /** The lesions' voxels numbered from 1, and the candidates' on from the last lesion. */
    numbers: Volume;
    maps: Map[];
  }

  /** Those of the label's columns in cases.csv that the page reads. The optional ones need a calibration. */
  interface Scores {
    lesions: number;
    lesions_low?: number;
    lesions_high?: number;
    volume_low_ml?: number;
    volume_high_ml?: number;
    volume_low_voxels?: number;
    volume_high_voxels?: number;
    expected_dice?: number;
  }

  /**
   * What a finding's chance of being real is: `p_real`, or the mean of its voxels' probability. A calibration has
   * recalibrated that probability or left it unchanged, and without a calibration it is raw.
   */
  type Estimate = "p_real" | "recalibrated" | "unchanged" | "raw";

  /** Each array has one entry a finding. */
  interface FindingColumns {
    check: string;
    estimate: Estimate;
    p_wrong: number[];
    voxels: number[];
    votes: (number | null)[];
    /** By the name of a `Measure`, without those that none of these findings has. */
    measures: Partial<Record<string, (number | null)[]>>;
  }

  /** `PictureWriter` in report/review/pictures.py: a box of whole numbers, which the scripts `files` hold in order. */
  interface Volume {
    origin: number[];
    shape: number[];
    bytesPerVoxel: 1 | 2 | 4;
    files: string[];
  }

  /** An intensity is `offset` + `step` x the stored number. */
  interface Plane extends Volume {
    offset: number;
    step: number;
    window: number[];
  }

  /** The stored number 255 stands for `top`. */
  interface Map extends Volume {
    kind: MapKind;
    top: number;
  }

  /** What one of a volume's `files` hands over. */
  interface Voxels {
    /** Compressed with zlib, in base64. */
    bytes: string;
  }
}
