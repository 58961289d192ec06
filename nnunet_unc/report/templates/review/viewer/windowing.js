// The grey window, which is [the intensity shown as black, that shown as white], and its controls. Takes from dom.js.
"use strict";

/**
 * The usual level and width in Hounsfield units.
 * @type {Record<string, [level: number, width: number]>}
 */
const CT_WINDOWS = {
  "soft tissue": [40, 400],
  liver: [60, 160],
  lung: [-600, 1500],
  bone: [400, 1800],
  brain: [40, 80],
};
const HEADROOM = 0.05;
const DRAG_PIXELS_PER_WIDTH = 250;

/** @type {(level: number, width: number) => Interval} */
const windowOf = (level, width) => [level - width / 2, level + width / 2];

/** @param {ReviewData.Channel} channel */
const isCt = channel => channel.name.toLowerCase() === "ct";

/** Calls `onChange` when the reader has set another window. */
class Windowing {
  /** @param {() => void} onChange */
  constructor(onChange) {
    this.onChange = onChange;
    /** @type {Map<number | ReviewData.Channel, { window: Interval, name: string }>} */
    this.chosen = new Map();
    /** @type {Scene | null} */
    this.scene = null;
    this.automatic = [0, 1];
    byId("preset").onchange = () => {
      const { value } = byId("preset");
      this.choose(value in CT_WINDOWS ? windowOf(...CT_WINDOWS[value]) : null, value);
    };
    byId("level").oninput = byId("width").oninput = () => {
      const level = byId("level").valueAsNumber;
      const width = byId("width").valueAsNumber;
      if (Number.isFinite(level) && width > 0) this.choose(windowOf(level, width), "custom");
    };
  }

  /** A window in Hounsfield units holds for every case, and any other only for its own image. */
  get key() {
    const { channel } = required(this.scene);
    return isCt(channel) ? channel.number : channel;
  }

  get window() {
    return this.chosen.get(this.key)?.window ?? this.automatic;
  }

  /**
   * Fit the automatic window to a scene, and widen it so that nothing in `range`, if there is one, is clipped.
   * @param {Scene} scene
   * @param {Interval | null} range
   */
  fit(scene, range) {
    const black = Math.min(...scene.planes.map(plane => plane.window[0]));
    const white = Math.max(...scene.planes.map(plane => plane.window[1]));
    const [low, high] = range ?? [black, black];
    this.scene = scene;
    this.automatic = [Math.min(black, low), Math.max(white, high + HEADROOM * (high - black))];
  }

  /**
   * Set a window and the name of its preset. Null returns to the automatic one.
   * @param {Interval | null} window
   * @param {string} name
   */
  choose(window, name) {
    if (!this.scene) return;
    if (window) this.chosen.set(this.key, { window, name });
    else this.chosen.delete(this.key);
    this.onChange();
  }

  /**
   * Dragging right widens the window, and dragging down darkens the picture.
   * @param {number} right
   * @param {number} down
   */
  drag(right, down) {
    const [black, white] = this.window;
    const width = white - black;
    const level = (black + white) / 2 + (down * width) / DRAG_PIXELS_PER_WIDTH;
    this.choose(windowOf(level, width * 2 ** (right / DRAG_PIXELS_PER_WIDTH)), "custom");
  }

  render() {
    const name = this.chosen.get(this.key)?.name ?? "auto";
    const presets = new Set(["auto", ...(isCt(required(this.scene).channel) ? Object.keys(CT_WINDOWS) : []), name]);
    fillSelect(
      byId("preset"),
      [...presets].map(preset => [preset, preset in CT_WINDOWS ? preset : `${preset} window`]),
      name,
    );
    const [black, white] = this.window;
    fillInput(byId("level"), Number(((black + white) / 2).toPrecision(4)));
    fillInput(byId("width"), Number((white - black).toPrecision(4)));
  }
}
