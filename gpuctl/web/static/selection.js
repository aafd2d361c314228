// Chooses GPUs and a time on the timeline, by dragging or with the arrow keys.

import { h, update } from "./dom.js";
import { moment, period } from "./format.js";
import { extent } from "./lanes.js";
import { offsetAt } from "./zone.js";

const LEAST_DRAG = 5; // pixels
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

// A selection reaches from one cell to another. A cell is a GPU's lane, and a slot of time that begins at `time`.
export class Selection {
  #chart = null; // the element with one host's lanes
  #anchor = null;
  #head = null;
  #pressedAt = null; // in pixels, while a pointer is down
  #pressedTime = null;
  #isShown = false;
  #isPast = false; // the last drag was wholly over past time

  // `view` gives the timeline as it is drawn, and `status` is told what is selected.
  constructor(root, status, view, onChosen) {
    Object.assign(this, { status, view, onChosen });
    root.addEventListener("pointerdown", (event) => this.#press(event));
    root.addEventListener("pointermove", (event) => this.#drag(event));
    root.addEventListener("pointerup", () => this.#release());
    root.addEventListener("pointercancel", () => this.#clear());
    root.addEventListener("keydown", (event) => this.#key(event));
    root.addEventListener("focusout", () => this.#pressedAt || this.#clear());
  }

  get #lanes() {
    return [...this.#chart.querySelectorAll(".lane[data-gpu]")];
  }

  // Slots begin on the clock's round times. None is wholly past, or beyond the right edge.
  #cell(time, lane) {
    const { now, since, span, slot } = this.view();
    const inRange = Math.max(now, since, Math.min(time, since + span - 1));
    const offset = offsetAt(inRange);
    return { time: Math.floor((inRange + offset) / slot) * slot - offset, lane: Math.max(0, Math.min(lane, this.#lanes.length - 1)) };
  }

  #timeAt(event) {
    const [{ since, span }, { left, width }] = [this.view(), this.#lanes[0].getBoundingClientRect()];
    return since + (span * (event.clientX - left)) / width;
  }

  #cellAt(event) {
    return this.#cell(this.#timeAt(event), this.#lanes.findLastIndex((lane) => lane.getBoundingClientRect().top <= event.clientY));
  }

  #press(event) {
    if (event.button !== 0 || !event.target.closest(".lane[data-gpu]")) return;
    this.#clear();
    this.#chart = event.target.closest(".chart");
    this.#pressedTime = this.#timeAt(event);
    this.#pressedAt = [event.clientX, event.clientY];
    this.#anchor = this.#head = this.#cellAt(event);
  }

  #drag(event) {
    if (!this.#pressedAt) return;
    if (!event.buttons) return this.#clear(); // it was let go outside the timeline
    const distance = Math.hypot(event.clientX - this.#pressedAt[0], event.clientY - this.#pressedAt[1]);
    if (!this.#isShown && !this.#isPast && distance < LEAST_DRAG) return;
    this.#chart.setPointerCapture(event.pointerId);
    this.#isPast = Math.max(this.#pressedTime, this.#timeAt(event)) < this.view().now;
    [this.#head, this.#isShown] = [this.#cellAt(event), !this.#isPast];
    this.draw();
  }

  #release() {
    if (this.#pressedAt && this.#isShown) this.#finish();
    this.#pressedAt = null;
  }

  #key(event) {
    if (!event.target.matches(".chart") || event.altKey || event.ctrlKey || event.metaKey) return;
    const { now, since, span, slot } = this.view();
    if (event.key === "Escape") this.#clear();
    if (event.key === "Enter" && this.#isShown) {
      event.preventDefault();
      this.#finish();
    }
    if (!(event.key in ARROWS) || since + span <= now) return;
    event.preventDefault();
    this.#chart = event.target;
    if (!this.#lanes.length) return;
    const [slots, lanes] = ARROWS[event.key];
    this.#head = this.#isShown ? this.#cell(this.#head.time + slots * slot, this.#head.lane + lanes) : this.#cell(now, 0);
    if (!event.shiftKey || !this.#isShown) this.#anchor = this.#head;
    this.#isShown = true;
    this.draw();
  }

  #chosen() {
    const [first, last] = [this.#anchor.lane, this.#head.lane].sort((a, b) => a - b);
    const lanes = this.#lanes.slice(first, last + 1);
    const begins = Math.min(this.#anchor.time, this.#head.time);
    const ends = Math.max(this.#anchor.time, this.#head.time) + this.view().slot;
    return { lanes, gpus: lanes.map((lane) => lane.dataset.gpu), begins: begins > this.view().now ? begins : null, ends };
  }

  #finish() {
    const { gpus, begins, ends } = this.#chosen();
    const { host } = this.#chart.dataset;
    this.#clear();
    this.onChosen({ host, gpus, begins, ends });
  }

  #clear() {
    [this.#isShown, this.#isPast, this.#pressedAt] = [false, false, null];
    this.draw();
  }

  // Call this again when they have been drawn anew.
  draw() {
    for (const mark of this.#chart?.querySelectorAll(".selected") ?? []) mark.remove();
    if (!this.#isShown) return update(this.status, this.#isPast && "That time is past. To book, drag to the right of the red line.");
    const { lanes, gpus, begins, ends } = this.#chosen();
    for (const lane of lanes) lane.append(h("div.selected", { style: extent(this.view(), begins ?? this.view().now, ends) }));
    update(this.status, `GPU ${gpus.join(",")} from ${begins ? period(begins, ends) : `now until ${moment(ends)}`}`);
  }
}
