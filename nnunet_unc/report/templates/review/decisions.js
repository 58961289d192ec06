// What the reader has said, its history for undoing, and the browser's copy of it. Takes from cohort.js.
"use strict";

/** The fields of a row besides its subject, as they are when nothing has been said. */
const BLANK = { decision: "", note: "", reader: "", inGroup: false };

/** Write rows so that a case's name and check code appear once: browsers keep only a few megabytes. */
function packRows(rows) {
  const groups = new Map();
  for (const row of rows) {
    const key = `${row.check} ${row.kind} ${row.label}`;
    if (!groups.has(key)) groups.set(key, [row.case, row.label, row.kind, row.check, []]);
    groups
      .get(key)
      .at(-1)
      .push([row.voxel ?? row.number, row.decision, row.note, row.reader, Number(row.inGroup)]);
  }
  return [...groups.values()];
}

function unpackRows(groups) {
  return groups.flatMap(([name, label, kind, check, rows]) =>
    rows.map(([which, decision, note, reader, inGroup]) => ({
      case: name,
      label,
      kind,
      check,
      decision,
      note,
      reader,
      inGroup: Boolean(inGroup),
      ...(kind === "missed" ? { number: 0, voxel: which } : { number: which }),
    })),
  );
}

/**
 * The browser's storage for the page at this address. Chromium gives all files on disk one storage, so the address is
 * in the keys: a copy of the folder starts empty. `works` turns false if the storage is blocked or full.
 */
class PageStorage {
  constructor() {
    this.prefix = `nnunet-unc review ${location.host}${location.pathname} `;
    this.works = true;
  }

  /** Return the text under a name, or null. */
  read(name) {
    try {
      return localStorage.getItem(this.prefix + name);
    } catch {
      this.works = false;
      return null;
    }
  }

  /** Store a text, and say whether that worked. */
  write(name, text) {
    try {
      localStorage.setItem(this.prefix + name, text);
      return true;
    } catch {
      return false;
    }
  }
}

/**
 * The rows of decisions.csv. A change is {subject, fields}, where `fields` are some of those of BLANK, or null to
 * remove a point. The rows of each result that was ever shown at this address stay in the browser until the reader
 * discards them.
 */
class Decisions {
  constructor(storage, result) {
    Object.assign(this, { storage, result, rows: new Map(), otherResults: {}, unsaved: false, done: [], undone: [] });
    this.storedText = null;
    this.refresh();
  }

  /** Take over what another tab has stored since, and say whether there was anything. */
  refresh() {
    const text = this.storage.read("decisions");
    if (text === null || text === this.storedText) return false;
    const { [this.result]: work, ...otherResults } = JSON.parse(text).results;
    this.rows = new Map(unpackRows(work?.rows ?? []).map(row => [subjectId(row), row]));
    Object.assign(this, { storedText: text, otherResults, unsaved: work?.unsaved ?? false });
    return true;
  }

  store() {
    const work = { rows: packRows(this.rows.values()), unsaved: this.unsaved };
    const text = JSON.stringify({ format: 1, results: { ...this.otherResults, [this.result]: work } });
    this.storage.works = this.storage.write("decisions", text);
    if (this.storage.works) this.storedText = text;
  }

  /** Return the row on a finding or a case. */
  on({ id }) {
    return this.rows.get(id) ?? BLANK;
  }

  pointsOf(scan) {
    return [...this.rows.values()].filter(row => row.kind === "missed" && row.check === scan.check);
  }

  /** Make changes that cannot be undone, and return the changes that would take them back. */
  change(changes) {
    this.refresh();
    const reverse = changes.map(change => this.changeRow(change)).reverse();
    this.unsaved = true;
    this.store();
    return reverse;
  }

  changeRow({ subject, fields }) {
    const id = subjectId(subject);
    const before = this.rows.get(id);
    const row = { ...BLANK, ...subject, ...before, ...fields };
    const saysSomething = row.kind === "missed" ? fields !== null : row.decision || row.note;
    if (saysSomething) this.rows.set(id, row);
    else this.rows.delete(id);
    if (row.kind === "missed") return { subject, fields: before ?? null };
    return { subject, fields: Object.fromEntries(Object.keys(fields).map(name => [name, (before ?? BLANK)[name]])) };
  }

  /** Make changes as one step of the history. `title` names the step, and `place` is where undoing it leads. */
  record(title, place, changes) {
    this.done.push({ title, place, changes: this.change(changes) });
    this.undone = [];
  }

  /** Take the last step back, and return it if there was one. */
  undo() {
    return this.replay(this.done, this.undone);
  }

  redo() {
    return this.replay(this.undone, this.done);
  }

  replay(from, to) {
    const step = from.pop();
    if (step) to.push({ ...step, changes: this.change(step.changes) });
    return step;
  }

  markSaved() {
    this.unsaved = false;
    this.store();
  }

  /** List the rows that are not about the masks of this page: those of other results, and of masks that changed. */
  strays(cohort) {
    const ofOtherResults = Object.values(this.otherResults).flatMap(work => unpackRows(work.rows));
    return [...ofOtherResults, ...[...this.rows.values()].filter(row => !cohort.scanOf(row))];
  }

  forgetStrays(cohort) {
    this.refresh();
    this.rows = new Map([...this.rows].filter(([, row]) => cohort.scanOf(row)));
    this.otherResults = {};
    this.store();
  }
}
