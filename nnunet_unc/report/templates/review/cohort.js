// The cases and their findings, which never change. Takes from dom.js.
"use strict";

/** @type {FindingKind[]} */
const KINDS = ["lesion", "candidate"];

/**
 * @param {string} kind
 * @returns {kind is FindingKind}
 */
const isFindingKind = kind => KINDS.some(each => each === kind);

/**
 * Split a check code, such as "v0123456789-abcdef0123", into that of the mask and that of the scan. Codes that were
 * saved before format 3 have no scan part.
 * @param {string} check
 */
function checkParts(check) {
  const [mask, scan = ""] = check.split("-");
  return { mask, scan };
}

/**
 * Say whether what was saved under one check code is about what the page shows under another.
 * @param {string} saved
 * @param {string} shown
 */
const checkFits = (saved, shown) => saved === shown || saved === checkParts(shown).mask;

/** @type {(check: string, kind: SubjectKind, number: number) => string} */
const numberedId = (check, kind, number) => `${check} ${kind} ${number}`;

/** @param {Subject} subject */
function subjectId({ check, kind, label, number, voxel }) {
  return voxel ? `${check} missed ${voxel.join(" ")} ${label}` : numberedId(check, kind, number);
}

/** One lesion or candidate. `value` is what its voxels hold in its label's volume of numbers. */
class Finding {
  /**
   * @param {Scan} scan
   * @param {ReviewData.Label} label
   * @param {FindingKind} kind
   * @param {number} index
   */
  constructor(scan, label, kind, index) {
    const columns = label.findings[kind];
    this.scan = scan;
    this.label = label;
    this.kind = kind;
    this.number = index + 1;
    this.check = columns.check;
    this.id = numberedId(this.check, kind, this.number);
    this.value = kind === "lesion" ? this.number : label.findings.lesion.voxels.length + this.number;
    this.voxels = columns.voxels[index];
    this.volume = this.voxels * scan.voxelVolume;
    this.estimate = columns.estimate;
    this.wrong = columns.p_wrong[index];
    this.real = kind === "lesion" ? 1 - this.wrong : this.wrong;
    this.votes = columns.votes[index];
  }

  /**
   * Return its value of a measure, or null if it has none.
   * @param {string} name
   */
  measure(name) {
    return this.label.findings[this.kind].measures[name]?.[this.number - 1] ?? null;
  }

  /** @returns {Subject} */
  get subject() {
    return { case: this.scan.name, label: this.label.name, kind: this.kind, number: this.number, check: this.check };
  }

  get name() {
    const label = this.scan.labels.length > 1 ? `${this.label.name} ` : "";
    return `${label}${this.kind} ${this.number}`;
  }

  /**
   * The expected wrong volume, or for "count" the expected change in the number of lesions.
   * @param {RankBy} rankBy
   */
  expectedError(rankBy) {
    return rankBy === "count" ? this.wrong : this.wrong * this.volume;
  }
}

/** One case, with all that report/review/case.py says of it. `rank` is its place in the reading order. */
class Scan {
  /**
   * @param {ReviewData.Case} content
   * @param {number} rank
   * @param {VolumeUnit} unit
   */
  constructor(content, rank, unit) {
    this.name = content.name;
    this.check = content.check;
    this.members = content.members;
    this.geometry = content.geometry;
    this.channels = content.channels;
    this.labels = content.labels;
    this.mask = content.mask;
    this.verdict = content.verdict;
    this.reasons = content.reasons;
    this.confidence = content.confidence;
    this.expectedDice = content.expectedDice;
    this.rank = rank;
    this.voxelVolume = unit === "ml" ? required(this.geometry.voxelMl) : 1;
    /** @type {Subject} */
    this.subject = { case: this.name, label: "", kind: "case", number: 0, check: this.check };
    this.id = subjectId(this.subject);
    this.findingsByLabel = new Map(
      this.labels.map(label => [
        label,
        KINDS.flatMap(kind => label.findings[kind].voxels.map((_, index) => new Finding(this, label, kind, index))),
      ]),
    );
    this.findings = [...this.findingsByLabel.values()].flat();
    /** @type {Partial<Record<RankBy, Finding[]>>} */
    this.rankings = {};
  }

  /**
   * Return the findings with the most expected error first, as uncertainty/ranking.py orders them.
   * @param {RankBy} rankBy
   */
  ranked(rankBy) {
    /** @type {(a: Finding, b: Finding) => number} */
    const compare = (a, b) => b.expectedError(rankBy) - a.expectedError(rankBy) || b.voxels - a.voxels;
    return (this.rankings[rankBy] ??= this.findings.toSorted(compare));
  }

  /**
   * The subject of a missed lesion at a voxel (x, y, z) of the stored image, counted from 1.
   * @param {string} labelName
   * @param {Voxel} voxel
   * @returns {Subject}
   */
  pointSubject(labelName, voxel) {
    return { ...this.subject, kind: "missed", label: labelName, voxel };
  }

  /** @param {ReviewData.Label} label */
  maskVolume(label) {
    return sum(label.findings.lesion.voxels, voxels => voxels) * this.voxelVolume;
  }
}

/** All cases of the page. `unit` is that of every volume: "ml", or "voxels" for images without units. */
class Cohort {
  /** @param {ReviewData} data */
  constructor(data) {
    /** @type {VolumeUnit} */
    this.unit = data.cases.every(content => content.geometry.voxelMl !== null) ? "ml" : "voxels";
    this.scans = data.cases.map((content, rank) => new Scan(content, rank, this.unit));
    this.labelNames = this.scans[0].labels.map(label => label.name);
    this.scanByCheck = new Map(this.scans.map(scan => [scan.check, scan]));
    this.scanByName = new Map(this.scans.map(scan => [scan.name, scan]));
    this.findingById = new Map(this.scans.flatMap(scan => scan.findings.map(finding => [finding.id, finding])));
    const checks = this.scans.flatMap(scan => [
      scan.check,
      ...scan.labels.flatMap(label => KINDS.map(kind => label.findings[kind].check)),
    ]);
    this.checkByMask = new Map(checks.map(check => [checkParts(check).mask, check]));
  }

  /**
   * Return the page's check code that a saved one fits. One that fits none is returned as it is, and finds nothing.
   * @param {string} saved
   */
  currentCheck(saved) {
    const shown = this.checkByMask.get(checkParts(saved).mask);
    return shown && checkFits(saved, shown) ? shown : saved;
  }

  /**
   * Say whether a check code was saved for another scan than the one that this page shows under a case's name.
   * @param {string} name
   * @param {string} saved
   */
  isOfAnotherScan(name, saved) {
    const { mask, scan: savedScan } = checkParts(saved);
    const shown = this.checkByMask.get(mask) ?? this.scanByName.get(name)?.check ?? "";
    const shownScan = checkParts(shown).scan;
    return Boolean(savedScan && shownScan) && savedScan !== shownScan;
  }

  /**
   * Return the case that a subject belongs to, or undefined if it is about masks that this page does not show.
   * @param {Subject} subject
   */
  scanOf(subject) {
    if (isFindingKind(subject.kind)) return this.findingById.get(subjectId(subject))?.scan;
    return this.scanByCheck.get(subject.check);
  }
}
