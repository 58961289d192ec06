// Saving decisions to a file, and loading those of a colleague or of another day.
// Takes from dom.js, cohort.js, decisions.js, decisions_file.js and geometry.js.
"use strict";

const MAX_FILE_BYTES = 10 ** 8;

class Transfer {
  /** @param {Page} page */
  constructor(page) {
    this.page = page;
    const input = byId("file");
    input.onchange = async () => {
      if (input.files?.length) await this.load(input.files[0]);
      input.value = "";
    };
  }

  /** The rows that are about this page's masks. */
  rows() {
    const { decisions, cohort } = this.page;
    return [...decisions.rows.values()].filter(row => cohort.scanOf(row));
  }

  /**
   * @param {string} name
   * @param {Row[]} rows
   */
  download(name, rows) {
    const { cohort, data } = this.page;
    /** @param {MissedRow} row */
    const positionOf = row => {
      const scan = cohort.scanOf(row);
      return scan ? new Geometry(scan.geometry).positionOf(row.voxel) : null;
    };
    const collator = new Intl.Collator("en", { numeric: true });
    /** @param {Row} row */
    const keyOf = row => `${row.case} ${row.label} ${row.kind}`;
    const ordered = rows.toSorted((a, b) => collator.compare(keyOf(a), keyOf(b)) || a.number - b.number);
    const file = new Blob([writeDecisions(ordered, data.format, positionOf)], { type: "text/csv" });
    element("a", { href: URL.createObjectURL(file), download: name }).click();
  }

  save() {
    const { decisions, reader } = this.page;
    decisions.refresh();
    this.download(reader ? `decisions-${reader.replace(/[^\p{L}\p{N}]+/gu, "-")}.csv` : "decisions.csv", this.rows());
    this.page.update(() => decisions.markSaved());
  }

  saveStrays() {
    this.download("earlier-decisions.csv", this.page.decisions.strays());
    byId("forget-strays").disabled = false;
  }

  /**
   * Add a file's rows to those of the page, as one step. A file with any bad row is not loaded.
   * @param {File} file
   */
  async load(file) {
    const { decisions, cohort, data, actions, worklist } = this.page;
    let loaded;
    try {
      if (file.size > MAX_FILE_BYTES) throw new Error(`It is larger than ${MAX_FILE_BYTES / 10 ** 6} MB.`);
      loaded = readDecisions(await readUtf8(file), cohort, data.format);
    } catch (error) {
      return ask(`${file.name} was not loaded`, [paragraph(messageOf(error))], { close: "Close" });
    }
    /** @param {Change} change */
    const present = change => decisions.on({ id: subjectId(change.subject) });
    const conflicts = new Set(
      loaded.changes.filter(change => {
        const verdicts = [present(change).decision, change.fields.decision];
        return verdicts.every(Boolean) && verdicts[0] !== verdicts[1];
      }),
    );
    const answer = conflicts.size ? await this.askAboutConflicts(file, [...conflicts], present) : "keep";
    if (!["keep", "take", "clear"].includes(answer)) return;

    /** @type {Change[]} */
    const changes = loaded.changes.map(change => {
      const settled = conflicts.has(change) ? answer : "keep";
      const fields =
        settled === "take" ? mergeFields(change.fields, present(change)) : mergeFields(present(change), change.fields);
      return { subject: change.subject, fields: settled === "clear" ? { ...fields, decision: "" } : fields };
    });
    const wasEmpty = !this.rows().length;
    this.page.update(() => {
      if (!changes.length) return;
      actions.record(`load ${file.name}`, changes);
      if (wasEmpty) decisions.markSaved();
      worklist.open(worklist.scans().find(scan => worklist.isUndecided(scan)) ?? worklist.scan);
    });
    await this.tellWhatWasLeftOut(loaded);
  }

  /** @param {ReturnType<typeof readDecisions>} loaded */
  async tellWhatWasLeftOut({ changes, ofOtherScans, foreign }) {
    const leftOut = ofOtherScans.length + foreign.length;
    if (!leftOut) return;
    /** @param {string[]} names */
    const listed = names => [...new Set(names)].join(", ");
    const lines = [];
    if (ofOtherScans.length) {
      lines.push(
        `The decisions on ${listed(ofOtherScans)} were made on another scan of that name. ` +
          "Load them into the page of that scan.",
      );
    }
    if (foreign.length) lines.push(`This page does not show the cases or masks of the rows on ${listed(foreign)}.`);
    lines.push("What was left out stays in the file.");
    const title = `Loaded ${counted(changes.length, "row")}, and left out ${leftOut}`;
    await ask(
      title,
      lines.map(line => paragraph(line)),
      { close: "Close" },
    );
  }

  /**
   * @param {File} file
   * @param {LoadedChange[]} conflicts
   * @param {(change: Change) => Fields} present
   */
  askAboutConflicts(file, conflicts, present) {
    const lines = conflicts.map(conflict => {
      const { subject, fields } = conflict;
      const what = this.page.cohort.findingById.get(subjectId(subject))?.name ?? "the whole case";
      const other = fields.reader || "the file";
      return element(
        "li",
        {},
        `${subject.case}, ${what}: ${present(conflict).decision} here, ${fields.decision} by ${other}`,
      );
    });
    const list = element("ul");
    for (const line of lines) list.append(line);
    const answers = {
      keep: "Keep these as they are here",
      take: "Take the file's",
      clear: "Leave them undecided",
      cancel: "Cancel",
    };
    return ask(`${file.name} disagrees with ${counted(conflicts.length, "decision")}`, [list], answers);
  }
}

/** @param {File} file */
async function readUtf8(file) {
  const bytes = await file.arrayBuffer();
  try {
    return new TextDecoder("utf-8", { fatal: true }).decode(bytes);
  } catch {
    throw new Error("It is no text in UTF-8. Save it as “CSV UTF-8”.");
  }
}
