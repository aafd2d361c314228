// Previous and Next for a long list. `skip` is how many rows come before the page.

import { refresh } from "./api.js";
import { h, update } from "./dom.js";

export class Pager {
  skip = 0;
  #length = 0;

  constructor(label) {
    const button = (text, direction) => {
      const onclick = () => this.turnTo(this.skip + direction * this.#length);
      return h("button", { onclick, "aria-label": `${text} ${label}` }, text);
    };
    [this.words, this.back, this.forth] = [h("span.dim"), button("Previous", -1), button("Next", 1)];
    this.node = h("div.bar.pager", { hidden: true }, this.words, this.back, this.forth);
  }

  turnTo(skip) {
    this.skip = Math.max(0, skip);
    refresh();
  }

  show(length, hasMore, words = "") {
    this.#length = length;
    [this.back.disabled, this.forth.disabled, this.node.hidden] = [!this.skip, !hasMore, !this.skip && !hasMore];
    update(this.words, words);
  }
}
