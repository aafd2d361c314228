// A GPU's use and memory over time, both from 0 to 100%.

import { h } from "./dom.js";
import { moment, size } from "./format.js";

// Each run of known points is drawn by itself, so that an unknown stretch is a gap and not a zero.
function paths(values, whole, x, name) {
  const runs = [[]];
  values.forEach((value, at) => {
    const y = (100 - 100 * Math.min(1, value / whole)).toFixed(1);
    if (value === null) runs.push([]);
    else runs.at(-1).push([x(at), y], [x(at + 1), y]);
  });
  const drawn = runs.filter((run) => run.length);
  const line = drawn.map((run) => `M${run.join("L")}`).join("");
  const area = drawn.map((run) => `M${run[0][0]},100L${run.join("L")}V100Z`).join("");
  return [name === "use" && h("path.area", { d: area }), h(`path.${name}`, { d: line })];
}

// The means count too, since the readings that were stored before release 0.4.2 have no peaks.
function peakOf(series) {
  const known = [...series.memory_peak, ...series.memory_used].filter((value) => value !== null);
  return known.length ? Math.max(...known) : null;
}

export function plot(gpu, trends, since, until) {
  const series = trends?.gpus[gpu.uuid] ?? { utilization: [], memory_used: [] };
  const x = (at) => Math.max(0, Math.min(100, (100 * (trends.begin + at * trends.step - since)) / (until - since))).toFixed(2);
  const known = series.utilization.filter((value) => value !== null);
  const mean = known.length ? `${Math.round(known.reduce((a, b) => a + b) / known.length)}%` : "unknown";
  const peak = series.memory_peak ? `, peak memory ${size(peakOf(series))}` : "";
  const label = `Since ${moment(since)}: mean use ${mean}${peak}`;
  return h("div.plot", { role: "img", "aria-label": label, title: label },
    h("svg", { viewBox: "0 -2 100 104", preserveAspectRatio: "none" },
      [0, 50, 100].map((y) => h("line", { x1: 0, x2: 100, y1: y, y2: y })),
      paths(series.utilization, 100, x, "use"),
      gpu.memory_total && paths(series.memory_used, gpu.memory_total, x, "memory")));
}
