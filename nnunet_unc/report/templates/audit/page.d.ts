// The types of the audit page, beside review/viewer/shared.d.ts. Only tsc reads this file.

interface Window {
  page: Page;
}

type ElementsById = SharedElements &
  Record<ButtonId, HTMLButtonElement> &
  Record<"search", HTMLInputElement> &
  Record<"rows", HTMLTableElement> &
  Record<"data" | "heading" | "finding" | "reason" | "sizes" | "problem", HTMLElement>;
type ButtonId = ViewerButtonId | "previous" | "next";

/** `audit_files` in report/audit.py. Change the two together. */
interface AuditData extends Pick<ReviewData, "channel" | "colours"> {
  cases: AuditCase[];
}

/** `draw_case` in report/audit.py. `mask` is the reference. */
interface AuditCase extends Pick<ReviewData.Case, "name" | "geometry" | "channels" | "mask"> {
  /** Why the image is not shown, or "". */
  problem: string;
  labels: ViewedLabel[];
}

/** A row of audit.csv with its volumes. `numbers` is 1 where the reference and the prediction differ. */
interface ViewedLabel extends LabelVolumes {
  rank: number;
  suspicion: number;
  finding: string;
  reason: string;
  dice: number;
  reference_voxels: number;
  predicted_voxels: number;
}

interface Scan extends AuditCase {
  findingsByLabel: Map<ViewedLabel, Finding[]>;
}

/** The voxels of a label's `numbers`. */
interface Finding {
  value: number;
}
