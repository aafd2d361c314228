// Short messages in a corner. Good news fades, and a refusal or a warning stays until it is closed.

import { h, problem } from "./dom.js";

const FADE_AFTER = 8000;
const box = document.getElementById("toast");

function show(content, stays) {
  box.querySelector(".fading")?.remove();
  const close = stays && h("button.close", { "aria-label": "Close the message", onclick: () => message.remove() }, "×");
  const message = h(stays ? "div" : "div.fading", null, h("div", null, content), close);
  box.append(message);
  while (box.children.length > 3) box.firstChild.remove();
  if (!stays) setTimeout(() => message.remove(), FADE_AFTER);
}

// `said` are the lines that gpuctl would have printed.
export function toast(content, said = []) {
  show([content, said.map((line) => h("div.dim", null, line))], said.length > 0);
}

export const toastRefusal = (error, ...more) => show([problem(error), more], true);
