// Which cases and findings are listed, in what order, which is selected, and how far the reader has come.
// Takes from dom.js.
"use strict";

/**
 * Return the rows sorted, or as they are for null. Rows without a value come last.
 * @template T
 * @param {T[]} rows
 * @param {Order<T> | null} order
 */
function sortedBy(rows, order) {
  if (!order) return rows;
  const sign = order.descending ? -1 : 1;
  /** @type {(a: SortValue, b: SortValue) => number} */
  const compare = (a, b) => {
    if (a === b) return 0;
    if (a === null || b === null) return a === null ? 1 : -1;
    return a > b ? sign : -sign;
  };
  return rows
    .map(row => ({ row, value: order.valueOf(row) }))
    .sort((a, b) => compare(a.value, b.value))
    .map(({ row }) => row);
}

/** The reader's place in the cohort. `scan` is null if no case is listed, and `finding` if none is selected. */
class Worklist {
  /**
   * @param {Cohort} cohort
   * @param {Decisions} decisions
   */
  constructor(cohort, decisions) {
    this.cohort = cohort;
    this.decisions = decisions;
    /** @type {Scan | null} */
    this.scan = null;
    /** @type {Finding | null} */
    this.finding = null;
    /** @type {RankBy} */
    this.rankBy = "volume";
    /** @type {Order<Scan> | null} */
    this.caseOrder = null;
    /** @type {Order<Finding> | null} */
    this.findingOrder = null;
    this.filter = { search: "", kind: "", label: "", onlyUndecided: false, voxels: [0, Infinity], real: [0, 100] };
  }

  /** @param {Finding | Scan} findingOrScan */
  isUndecided(findingOrScan) {
    return !this.decisions.on(findingOrScan).decision;
  }

  scans() {
    const wanted = this.filter.search.trim().toLowerCase();
    return sortedBy(
      this.cohort.scans.filter(scan => scan.name.toLowerCase().includes(wanted)),
      this.caseOrder,
    );
  }

  /** @param {Finding} finding */
  passesFilter(finding) {
    const { kind, label, onlyUndecided, voxels, real } = this.filter;
    /** @type {(value: number, limits: Interval) => boolean} */
    const within = (value, [low, high]) => low <= value && value <= high;
    return (
      (!kind || finding.kind === kind) &&
      (!label || finding.label.name === label) &&
      within(finding.voxels, voxels) &&
      within(Math.round(100 * finding.real), real) &&
      (!onlyUndecided || this.isUndecided(finding))
    );
  }

  findings(scan = this.scan) {
    return sortedBy(scan?.ranked(this.rankBy).filter(finding => this.passesFilter(finding)) ?? [], this.findingOrder);
  }

  undecidedFindings(scan = this.scan) {
    return this.findings(scan).filter(finding => this.isUndecided(finding));
  }

  /**
   * @param {Scan | null | undefined} scan
   * @param {Finding | null | undefined} finding
   */
  select(scan, finding) {
    this.scan = scan ?? null;
    this.finding = finding ?? null;
  }

  /**
   * Go to a case's first undecided finding. If it has none, none is selected, so that no key overwrites a decision.
   * @param {Scan | null | undefined} scan
   */
  open(scan) {
    this.select(scan, scan && this.undecidedFindings(scan)[0]);
  }

  /** Start at the top of the list, after its filter or its order has changed. */
  restart() {
    const scans = this.scans();
    this.open(scans.find(scan => scan === this.scan) ?? scans[0]);
  }

  /**
   * Return the listed cases after this one (direction 1) or before it (-1), the nearest first.
   * @param {1 | -1} direction
   */
  scansBeyond(direction) {
    const scans = direction > 0 ? this.scans() : this.scans().toReversed();
    return scans.slice(positionIn(scans, this.scan) + 1);
  }

  /** @param {1 | -1} direction */
  stepCase(direction) {
    const [neighbour] = this.scansBeyond(direction);
    if (neighbour) this.open(neighbour);
  }

  /**
   * Go to the next or the previous listed finding, whether or not it is decided, and on into other cases.
   * @param {1 | -1} direction
   */
  stepFinding(direction) {
    /** @param {Scan | null} scan */
    const inDirection = scan => (direction > 0 ? this.findings(scan) : this.findings(scan).toReversed());
    const here = inDirection(this.scan);
    const neighbour = here[positionIn(here, this.finding) + 1];
    const scan = neighbour ? this.scan : this.scansBeyond(direction).find(other => this.findings(other).length);
    if (scan) this.select(scan, neighbour ?? inDirection(scan)[0]);
  }

  /**
   * Return the undecided finding that follows the selected one, or else one that was skipped. It is asked for before
   * a decision, which may move the selected finding within the list. The last one leaves the reader in her case.
   */
  nextUndecided() {
    const findings = this.findings();
    const at = positionIn(findings, this.finding);
    return [...findings.slice(at + 1), ...findings.slice(0, Math.max(at, 0))].find(finding =>
      this.isUndecided(finding),
    );
  }

  /** Return the next listed case that is neither checked nor unusable, or else one that was skipped. */
  nextOpenCase() {
    return [...this.scansBeyond(1), ...this.scansBeyond(-1).toReversed()].find(scan => this.isUndecided(scan));
  }

  /**
   * Return the `total` expected error of some cases, what is `left` of it, and the `share` that is dealt with.
   * @param {Scan[]} scans
   */
  progress(scans) {
    let total = 0;
    let left = 0;
    for (const finding of scans.flatMap(scan => scan.findings)) {
      total += finding.expectedError(this.rankBy);
      if (this.isUndecided(finding)) left += finding.expectedError(this.rankBy);
    }
    return { total, left, share: total ? 1 - left / total : 1 };
  }

  /** The unit of an expected error. */
  get errorUnit() {
    return this.rankBy === "count" ? "lesions" : this.cohort.unit;
  }

  /** Where the reader is, as JSON data for `resume`. */
  get place() {
    return { scan: this.scan?.name, finding: this.finding?.id };
  }

  /** @param {StoredPlace} place */
  resume(place) {
    const scan = this.cohort.scanByName.get(place.scan ?? "");
    const [check, kind, number] = (place.finding ?? "").split(" ");
    const finding = this.cohort.findingById.get([this.cohort.currentCheck(check), kind, number].join(" "));
    if (finding) this.select(finding.scan, finding);
    else this.open(scan ?? this.scans()[0]);
  }
}
