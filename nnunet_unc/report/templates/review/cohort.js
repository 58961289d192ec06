// The cases and their findings, which never change. Takes from dom.js.
"use strict";

const KINDS = ["lesion", "candidate"];

/** A subject is what a row of decisions.csv is about: a finding, a whole case, or a point where a lesion was missed. */
function subjectId({ check, kind, label, number, voxel }) {
  return kind === "missed" ? `${check} missed ${voxel.join(" ")} ${label}` : `${check} ${kind} ${number}`;
}

/** One lesion or candidate. `value` is what its voxels hold in its label's volume of numbers. */
class Finding {
  constructor(scan, label, kind, index) {
    const columns = label.findings[kind];
    Object.assign(this, { scan, label, kind, number: index + 1, check: columns.check });
    this.id = subjectId(this);
    this.value = kind === "lesion" ? this.number : label.findings.lesion.voxels.length + this.number;
    this.voxels = columns.voxels[index];
    this.volume = this.voxels * scan.voxelVolume;
    this.wrong = columns.p_wrong[index];
    this.real = kind === "lesion" ? 1 - this.wrong : this.wrong;
    this.lsu = columns.lsu[index];
    this.votes = columns.votes[index];
  }

  get subject() {
    return { case: this.scan.name, label: this.label.name, kind: this.kind, number: this.number, check: this.check };
  }

  get name() {
    const label = this.scan.labels.length > 1 ? `${this.label.name} ` : "";
    return `${label}${this.kind} ${this.number}`;
  }

  /** The expected wrong volume, or for "count" the expected change in the number of lesions. */
  expectedError(rankBy) {
    return rankBy === "count" ? this.wrong : this.wrong * this.volume;
  }
}

/** One case, with all that review_case.py says of it. `rank` is its place in the reading order. */
class Scan {
  constructor(content, rank, unit) {
    Object.assign(this, content, { rank });
    this.voxelVolume = unit === "ml" ? this.geometry.voxelMl : 1;
    this.subject = { case: this.name, label: "", kind: "case", number: 0, check: this.check };
    this.id = subjectId(this.subject);
    this.findingsByLabel = new Map(
      this.labels.map(label => [
        label,
        KINDS.flatMap(kind => label.findings[kind].voxels.map((_, index) => new Finding(this, label, kind, index))),
      ]),
    );
    this.findings = [...this.findingsByLabel.values()].flat();
    this.rankings = {};
  }

  /** Return the findings with the most expected error first, as evaluation/ranking.py orders them. */
  ranked(rankBy) {
    const compare = (a, b) => b.expectedError(rankBy) - a.expectedError(rankBy) || b.voxels - a.voxels;
    return (this.rankings[rankBy] ??= this.findings.toSorted(compare));
  }

  /** The subject of a missed lesion at a voxel (x, y, z) of the stored image, counted from 1. */
  pointSubject(labelName, voxel) {
    return { ...this.subject, kind: "missed", label: labelName, voxel };
  }

  maskVolume(label) {
    return sum(label.findings.lesion.voxels, voxels => voxels) * this.voxelVolume;
  }
}

/** All cases of the page. `unit` is that of every volume: "ml", or "voxels" for images without units. */
class Cohort {
  constructor(data) {
    this.unit = data.cases.every(content => content.geometry.voxelMl !== null) ? "ml" : "voxels";
    this.scans = data.cases.map((content, rank) => new Scan(content, rank, this.unit));
    this.labelNames = this.scans[0].labels.map(label => label.name);
    this.scanByCheck = new Map(this.scans.map(scan => [scan.check, scan]));
    this.scanByName = new Map(this.scans.map(scan => [scan.name, scan]));
    this.findingById = new Map(this.scans.flatMap(scan => scan.findings.map(finding => [finding.id, finding])));
  }

  /** Return the case that a subject belongs to, or undefined if it is about masks that this page does not show. */
  scanOf(subject) {
    if (KINDS.includes(subject.kind)) return this.findingById.get(subjectId(subject))?.scan;
    return this.scanByCheck.get(subject.check);
  }
}
