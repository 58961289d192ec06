// Everything by which the reader changes her decisions. Takes from dom.js and cohort.js.
"use strict";

class Actions {
  /** @param {Page} page */
  constructor(page) {
    this.page = page;
  }

  /**
   * Record changes as one step, whose undoing leads back to the present selection.
   * @param {string} title
   * @param {Change[]} changes
   */
  record(title, changes) {
    const {
      decisions,
      worklist: { scan, finding },
    } = this.page;
    decisions.record(title, { scan, finding }, changes);
  }

  /**
   * @param {Finding | Scan} findingOrScan
   * @param {Verdict} decision
   */
  verdictOn({ subject }, decision, inGroup = false) {
    return { subject, fields: { decision, inGroup, reader: this.page.reader } };
  }

  /**
   * Accept or reject the selected finding, but only while it is on the screen, and go to the next undecided one.
   * @param {"accept" | "reject"} verdict
   */
  decide(verdict) {
    const { worklist, viewer } = this.page;
    const { scan, finding } = worklist;
    if (!finding || !viewer.isSeen) return;
    if (!viewer.showsFinding) {
      viewer.recentre();
      return viewer.say(`Not decided yet: ${finding.name} was out of view. Here it is.`);
    }
    this.page.update(() => {
      const next = worklist.nextUndecided();
      this.record(`${verdict} ${finding.name}`, [this.verdictOn(finding, verdict)]);
      worklist.select(scan, next);
    });
  }

  leaveUndecided() {
    const { worklist } = this.page;
    const { finding } = worklist;
    if (!finding || worklist.isUndecided(finding)) return;
    this.page.update(() => this.record(`clear ${finding.name}`, [this.verdictOn(finding, "")]));
  }

  /** Give one verdict to all listed findings that have none, once the reader has been told how much that is. */
  async decideGroup() {
    const { worklist, cohort } = this.page;
    const openScans = worklist.scans().filter(scan => worklist.isUndecided(scan) || scan === worklist.scan);
    const groups = [worklist.undecidedFindings(), openScans.flatMap(scan => worklist.undecidedFindings(scan))];
    const scopes = ["In this case", "In all listed cases that are not done"];
    const choices = groups.map((_, index) => element("input", { type: "radio", name: "scope", checked: index === 0 }));
    const options = groups.map((group, index) => {
      const parts = KINDS.map(kind => {
        const ofKind = group.filter(finding => finding.kind === kind);
        return `${counted(ofKind.length, kind)} (${amount(sum(ofKind, finding => finding.volume))} ${cohort.unit})`;
      });
      return paragraph(element("label", {}, choices[index], ` ${scopes[index]}: ${parts.join(" and ")}`));
    });
    const effect = "Rejecting removes the lesions from the mask, and accepting adds the candidates. You can undo it.";
    const answers = { accept: "Accept them", reject: "Reject them", cancel: "Cancel" };
    const verdict = await ask(
      "Decide all undecided findings that pass the filter",
      [...options, paragraph(effect)],
      answers,
    );
    const group = groups[choices.findIndex(choice => choice.checked)].filter(finding => worklist.isUndecided(finding));
    if ((verdict !== "accept" && verdict !== "reject") || !group.length) return;
    this.page.update(() => {
      this.record(
        `${verdict} ${counted(group.length, "finding")}`,
        group.map(finding => this.verdictOn(finding, verdict, true)),
      );
      worklist.restart();
    });
  }

  /**
   * Mark the case as "checked" or "unusable" and go to the next open one, or take that very mark back.
   * @param {"checked" | "unusable"} mark
   */
  markCase(mark) {
    const { worklist, decisions, viewer } = this.page;
    const { scan } = worklist;
    if (!scan || !viewer.isSeen) return;
    this.page.update(() => {
      if (decisions.on(scan).decision === mark) return this.record(`reopen ${scan.name}`, [this.verdictOn(scan, "")]);
      const next = worklist.nextOpenCase();
      this.record(`${scan.name} ${mark}`, [this.verdictOn(scan, mark)]);
      if (next) worklist.open(next);
      else viewer.say("That was the last case. Save your decisions.", { lasting: true });
    });
  }

  /** @param {Point} point */
  addPoint(point) {
    const { scan, label, geometry } = required(this.page.viewer.scene);
    const subject = scan.pointSubject(label.name, geometry.voxelOf(point));
    this.page.update(() => this.record("missed lesion", [{ subject, fields: { reader: this.page.reader } }]));
    byId("points").lastElementChild?.scrollIntoView({ block: "nearest" });
  }

  /** @param {Subject} subject */
  removePoint(subject) {
    this.page.update(() => this.record("remove point", [{ subject, fields: null }]));
  }

  /**
   * A note is kept at every key, and its field has an undo of its own.
   * @param {Subject} subject
   * @param {string} note
   */
  writeNote(subject, note) {
    this.page.update(() => this.page.decisions.change([{ subject, fields: { note } }]));
  }

  /**
   * `direction` is "undo" or "redo". The page returns to where the step was made, to show its effect.
   * @param {"undo" | "redo"} direction
   */
  retrace(direction) {
    const { decisions, worklist } = this.page;
    this.page.update(() => {
      const step = direction === "undo" ? decisions.undo() : decisions.redo();
      if (step) worklist.select(step.place.scan, step.place.finding);
    });
  }
}
