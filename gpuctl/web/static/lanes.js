// Draws one host's part of the timeline: a lane for each GPU, and one for the jobs that wait.

import { h } from "./dom.js";
import { count, duration, moment, percent } from "./format.js";
import { colour } from "./users.js";

const OPEN_PART = 0.07; // of the timeline, over which a job with no limit fades out

// Where a time is, from 0 to 100.
export const place = (view, time) => Math.max(0, Math.min(100, (100 * (time - view.since)) / view.span));
export const extent = (view, begun, ended) => `left:${place(view, begun)}%;width:${place(view, ended) - place(view, begun)}%`;
const isInView = (view, begun, ended) => ended > view.since && begun < view.since + view.span;

// Gives each item the first row that is free at its start, so only sharers lie one above the other.
function inRows(items) {
  const freeAt = [];
  const placed = items.toSorted((a, b) => a.begun - b.begun).map((item) => {
    const free = freeAt.findIndex((until) => until <= item.begun);
    const row = free < 0 ? freeAt.length : free;
    freeAt[row] = item.until ?? item.ended;
    return { ...item, row };
  });
  return [placed, Math.max(1, freeAt.length)];
}

function block(spec, view, item, begun, ended, title, text) {
  if (!isInView(view, begun, ended)) return null;
  const style = `${colour(item.user)};--row:${item.row};${extent(view, begun, ended)}`;
  const kind = spec.startsWith("a.") ? { href: `#/job/${item.job}`, draggable: "false" } : { role: "img" };
  return h(spec, { ...kind, title, "aria-label": title, style }, h("span", null, text));
}

const nameOf = (item) => `${item.user} #${item.job} ${item.what}`;

function describe(bar) {
  const use = bar.use === null ? "" : `, ${percent(bar.use)} use`;
  return `${nameOf(bar)}, ${moment(bar.begun)} to ${bar.is_running ? "now" : moment(bar.ended)}${use}`;
}

// What is left of a running job is no link, so that a booking can be dragged over it.
function jobBlocks(view, bar) {
  const ran = block("a.ran", view, bar, bar.begun, bar.ended, describe(bar), nameOf(bar));
  if (!bar.is_running) return ran;
  if (bar.time_left === null) return [ran, block("div.to-come.open", view, bar, bar.ended, bar.until, `${nameOf(bar)} has no time limit`, nameOf(bar))];
  return [ran, block("div.to-come", view, bar, bar.ended, bar.until, `${nameOf(bar)} may run until ${moment(bar.until)}`, nameOf(bar))];
}

function clusterMark(view, cluster) {
  const { only, row, begun, ended } = cluster;
  if (only) return block("a.short", view, { ...only, row }, begun, ended, describe(only));
  const whose = Object.entries(cluster.jobs).map(([user, number]) => `${count(number, "short job")} of ${user}`);
  const title = `${whose.join(" and ")}, ${duration(cluster.seconds)} in all, ${moment(begun)} to ${moment(ended)}`;
  return h("div.short", { role: "img", title, "aria-label": title, style: `--row:${row};${extent(view, begun, ended)}` });
}

// A box cannot be narrower than a pixel, and a path can.
function slivers(view, clusters, rows) {
  const paths = new Map();
  for (const { row, slivers } of clusters) {
    for (const { user, begun, ended } of slivers) {
      const [left, right] = [place(view, begun), place(view, ended)].map((x) => x.toFixed(5));
      paths.set(user, `${paths.get(user) ?? ""}M${left},${row}H${right}v1H${left}z`);
    }
  }
  const drawn = [...paths].map(([user, d]) => h("path", { d, style: colour(user) }));
  return h("svg", { viewBox: `0 0 100 ${rows}`, preserveAspectRatio: "none", "aria-hidden": "true" }, drawn);
}

function band(view, booking) {
  const ends = booking.ends ?? Infinity;
  const text = `${booking.id} ${booking.user ?? "maintenance"}`;
  const title = `${text}, from ${moment(booking.begins)}${booking.ends ? ` to ${moment(ends)}` : ""}`;
  const style = `${booking.user ? colour(booking.user) : ""};${extent(view, booking.begins, ends)}`;
  return h(`div.band.${booking.kind}`, { role: "img", title, "aria-label": title, style }, h("span", null, text));
}

// A GPU that no job has may still not be free, and nobody knows for how long.
function trouble(view, { state, reason }) {
  const ended = view.now + OPEN_PART * view.span;
  const title = reason ? `${state}: ${reason}` : state;
  return isInView(view, view.now, ended) &&
    h("div.to-come.open.trouble", { role: "img", title, "aria-label": title, style: extent(view, view.now, ended) }, h("span", null, state));
}

function gpuLane(view, host, gpu) {
  const untilOf = (bar) => (bar.is_running ? bar.ended + (bar.time_left ?? OPEN_PART * view.span) : bar.ended);
  const bars = host.bars.filter((bar) => bar.gpu === gpu).map((bar) => ({ ...bar, until: untilOf(bar) }));
  const [items, jobRows] = inRows([...bars, ...host.clusters.filter((cluster) => cluster.gpu === gpu)]);
  const isShown = (booking) => booking.gpus.includes(gpu) && isInView(view, booking.begins, booking.ends ?? Infinity);
  const bookings = [...host.past_bookings, ...host.bookings].filter(isShown);
  // A band is as high as its lane, so one more row keeps it in sight below a job's bar.
  const isCovered = (booking) => bars.some((bar) => bar.until > booking.begins && bar.begun < (booking.ends ?? Infinity));
  const rows = bookings.some(isCovered) ? jobRows + 1 : jobRows;
  const clusters = items.filter((item) => item.slivers);
  const name = `GPU ${gpu}${host.target ? ` of ${host.target}` : ""}`;
  return [
    h("span.dim", null, `GPU ${gpu}`),
    h("div.lane", { "data-gpu": gpu, role: "group", "aria-label": name, style: `--rows:${rows}` },
      slivers(view, clusters, rows),
      bookings.map((booking) => band(view, booking)),
      host.troubles.filter((each) => each.gpu === gpu).map((each) => trouble(view, each)),
      items.map((item) => (item.slivers ? clusterMark(view, item) : jobBlocks(view, item)))),
  ];
}

function waitingLane(view, host) {
  const foreseen = host.foreseen.map((job) => ({ ...job, ended: job.begun + (job.time ?? OPEN_PART * view.span) }));
  const [jobs, rows] = inRows(foreseen.filter((job) => isInView(view, job.begun, job.ended)));
  if (!jobs.length) return null;
  const blocks = jobs.map((job) => {
    const start = job.is_guess ? `may start around ${moment(job.begun)}, as a guess` : `should start by ${moment(job.begun + 59)}`;
    const spec = `a.to-come${job.is_guess ? ".guess" : ""}${job.time ? "" : ".open"}`;
    return block(spec, view, job, job.begun, job.ended, `${nameOf(job)} needs ${count(job.gpus, "GPU")}, and ${start}`, nameOf(job));
  });
  return [h("span.dim", null, "Waiting"), h("div.lane.waiting", { role: "group", "aria-label": "Waiting", style: `--rows:${rows}` }, blocks)];
}

export const lanes = (view, host) => [host.gpus.map((gpu) => gpuLane(view, host, gpu)), waitingLane(view, host)];
