// As much of a terminal as logs need: colours, and the cursor movements with which progress bars redraw.

import { indexed, legible, LOG, TEXT } from "./colours.js";
import { h } from "./dom.js";

const MAX_COLUMNS = 2000;
const TOKEN = /\x1b\[([0-?]*)[ -/]*([@-~])|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\x1b[ -/]*[0-~]|([^\x00-\x1f\x7f]+)|[^]/g;
const UNFINISHED = /\x1b(?:\[[0-?]{0,64}|\][^\x07\x1b\n]{0,999}\x1b?|[ -/])?$/;
const SWITCHES = {
  1: { bold: true }, 2: { faint: true }, 3: { italic: true }, 4: { underline: true }, 7: { inverse: true },
  22: { bold: false, faint: false }, 23: { italic: false }, 24: { underline: false }, 27: { inverse: false },
  39: { fore: null }, 49: { back: null },
};

// A code's arguments follow it after colons, or, for a colour, may pose as further codes.
function restyled(pen, parameters) {
  const codes = parameters.split(";");
  while (codes.length) {
    const [code, ...own] = codes.shift().split(":").map(Number);
    const layer = Math.floor(code / 10) % 2 ? "fore" : "back";
    if (code === 0) pen = {};
    else if (code === 4 && own.length) pen = { ...pen, underline: own[0] !== 0 };
    else if (code in SWITCHES) pen = { ...pen, ...SWITCHES[code] };
    else if ([38, 48, 58].includes(code)) {
      const [kind, ...values] = own.length ? own : codes.splice(0, Number(codes[0]) === 5 ? 2 : 4).map(Number);
      const levels = values.length > 3 ? values.slice(1, 4) : values; // a colour space may come first
      const colour = kind === 5 ? indexed(values[0]) : levels;
      const isWhole = colour.length === 3 && colour.every((level) => level >= 0 && level <= 255);
      if (code !== 58 && isWhole) pen = { ...pen, [layer]: colour }; // 58 is the underline's
    } else if (code % 10 < 8 && [3, 4, 9, 10].includes(Math.floor(code / 10))) {
      pen = { ...pen, [layer]: indexed((code % 10) + (code >= 90 ? 8 : 0)) };
    }
  }
  return pen;
}

function css(pen) {
  const [fore, back] = pen.inverse ? [pen.back ?? LOG, pen.fore ?? TEXT] : [pen.fore, pen.back];
  return [
    (fore || back) && `color:rgb(${legible(fore ?? TEXT, back ?? LOG)})`, back && `background:rgb(${back})`,
    pen.bold && "font-weight:bold", pen.faint && !back && "opacity:.7",
    pen.italic && "font-style:italic", pen.underline && "text-decoration:underline",
  ].filter(Boolean).join(";");
}

export class Screen {
  constructor(element) {
    this.element = element;
    this.clear();
  }

  clear() {
    this.element.replaceChildren();
    Object.assign(this, { lines: [], row: 0, column: 0, pen: {}, style: "", held: "", changed: new Set() });
    this.decoder = new TextDecoder();
  }

  // A piece may end in the middle of a character, or of an escape sequence.
  write(bytes) {
    const text = this.held + this.decoder.decode(bytes, { stream: true });
    this.held = UNFINISHED.exec(text.slice(-1100))?.[0] ?? "";
    for (const [token, parameters, command, plain] of text.slice(0, text.length - this.held.length).matchAll(TOKEN)) {
      if (plain) this.put(plain);
      else if (command) this.obey(command, parameters);
      else if (token === "\n") this.newLine();
      else if (token === "\r") this.column = 0;
      else if (token === "\b") this.column = Math.max(0, this.column - 1);
      else if (token === "\t") this.column += 8 - (this.column % 8);
    }
    this.draw();
  }

  line() {
    while (this.lines.length <= this.row) this.lines.push({ cells: [], styles: [], node: this.element.appendChild(h("div")) });
    this.changed.add(this.lines[this.row]);
    return this.lines[this.row];
  }

  newLine() {
    this.line();
    [this.row, this.column] = [this.row + 1, 0];
  }

  put(text) {
    let line = this.line();
    for (const character of text) {
      if (this.column >= MAX_COLUMNS) {
        this.newLine();
        line = this.line();
      }
      [line.cells[this.column], line.styles[this.column++]] = [character, this.style];
    }
  }

  obey(command, parameters) {
    if (/^[<-?]/.test(parameters)) return; // private to some terminal
    const numbers = parameters.split(";").map(Number);
    const steps = numbers[0] || 1;
    if ("EF".includes(command)) this.column = 0;
    if (command === "m") this.style = css((this.pen = restyled(this.pen, parameters)));
    else if ("AF".includes(command)) this.row = Math.max(0, this.row - steps);
    else if ("BE".includes(command)) this.row = Math.min(this.lines.length, this.row + steps);
    else if ("CDG".includes(command)) {
      const column = { C: this.column + steps, D: this.column - steps, G: steps - 1 }[command];
      this.column = Math.max(0, Math.min(MAX_COLUMNS, column));
    } else if (command === "K" || (command === "J" && !numbers[0])) {
      const { cells, styles } = this.line();
      if (numbers[0] === 1) for (const list of [cells, styles]) list.fill(undefined, 0, this.column + 1);
      else cells.length = styles.length = numbers[0] ? 0 : Math.min(cells.length, this.column);
      if (command === "J") for (const line of this.lines.splice(this.row + 1)) line.node.remove();
    }
  }

  draw() {
    for (const { cells, styles, node } of this.changed) {
      const runs = [];
      for (let at = 0; at < cells.length; at++) {
        if (runs.at(-1)?.style !== (styles[at] ?? "")) runs.push({ style: styles[at] ?? "", text: "" });
        runs.at(-1).text += cells[at] ?? " ";
      }
      node.replaceChildren(h("span", null, runs.map(({ style, text }) => (style ? h("span", { style }, text) : text))));
    }
    this.changed.clear();
  }

  dropFirst(number) {
    for (const line of this.lines.splice(0, number)) line.node.remove();
    this.row = Math.max(0, this.row - number);
  }
}
