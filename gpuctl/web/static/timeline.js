// The past, the present and the forecast of every GPU, with bookings and maintenance.

import { get, LONG_PATIENCE, poll, refresh } from "./api.js";
import { askToBook, bookingTable } from "./bookings.js";
import { chooser, empty, h, heading, update } from "./dom.js";
import { clock, day, period } from "./format.js";
import { lanes, place } from "./lanes.js";
import { Selection } from "./selection.js";
import { legend } from "./users.js";
import { fromWall, toWall } from "./zone.js";

const [MINUTE, HOUR, DAY] = [60, 3600, 86400];
const SPANS = { "An hour": HOUR, "8 hours": 8 * HOUR, "A day": DAY, "A week": 7 * DAY, "4 weeks": 28 * DAY };
// By span: the time between two ticks, and the slot to which a selection is rounded.
const SCALES = {
  [HOUR]: [10 * MINUTE, MINUTE], [8 * HOUR]: [HOUR, 15 * MINUTE], [DAY]: [3 * HOUR, 30 * MINUTE],
  [7 * DAY]: [DAY, 3 * HOUR], [28 * DAY]: [4 * DAY, DAY],
};
const PAST_PART = 1 / 3;

// Counted on the clock from a midnight, so that they are round times.
function tickTimes(view) {
  const [step] = SCALES[view.span];
  const midnight = Math.floor(toWall(view.since) / DAY) * DAY;
  const times = Array.from({ length: Math.ceil((view.span + DAY) / step) + 1 }, (_, number) => fromWall(midnight + number * step));
  return times.filter((time) => view.since <= time && time < view.since + 0.93 * view.span);
}

function axis(view) {
  const ticks = tickTimes(view).map((time) =>
    h("span", { style: `left:${place(view, time)}%` }, clock(time) === "00:00" ? day(time) : clock(time)));
  return [h("span"), h("div.ticks.dim", null, ticks)];
}

function chart(view, host) {
  const isNowInView = view.since <= view.now && view.now < view.since + view.span;
  const label = `Timeline${host.target ? ` of ${host.target}` : ""}`;
  const unforeseen = host.waiting - host.foreseen.length;
  return h("div.card", { "data-key": label },
    host.target && h("h3", null, host.target),
    h("div.chart", { tabindex: 0, role: "group", "aria-label": label, "aria-describedby": "how", "data-host": host.target, style: `--now:${place(view, view.now)}%` },
      axis(view), lanes(view, host), isNowInView && h("div.now", { title: "now" })),
    unforeseen > 0 && h("p.dim", null, `${unforeseen.toLocaleString("en")} waiting, with no start to draw yet.`),
    host.is_cut && h("p.dim", null, "The oldest jobs are left out: this reaches back 31 days, or 20,000 jobs."));
}

function key(view) {
  const users = view.hosts.flatMap((host) => [
    ...[...host.bars, ...host.foreseen, ...host.past_bookings, ...host.bookings].map((each) => each.user),
    ...host.clusters.flatMap((cluster) => Object.keys(cluster.jobs)),
  ]);
  const kinds = { ran: "ran", "to-come": "may run", band: "booked" };
  return legend(users.filter(Boolean), Object.entries(kinds).map(([kind, text]) => h("span.sample.dim", null, h(`span.${kind}`), text)));
}

export function timelinePage(main, signal) {
  let [view, shift] = [null, 0]; // by how many halves of the span it is moved
  const moveTo = (halves) => {
    shift = halves;
    refresh();
  };
  const span = chooser("Time shown", "timeline", SPANS, DAY, () => moveTo(0));
  const controls = h("div.bar", null,
    h("button", { onclick: () => moveTo(shift - 1) }, "Earlier"),
    h("button", { onclick: () => moveTo(0) }, "Present"),
    h("button", { onclick: () => moveTo(shift + 1) }, "Later"), span);
  const book = h("button.primary", { disabled: true, onclick: () => askToBook(view.hosts) }, "Book GPUs");
  const [range, charts, list] = [h("p.dim.period"), h("div.charts", null, empty("Loading…")), h("div")];
  const status = h("p.chosen", { role: "status" });
  const how = h("p.dim", { id: "how" }, "To book, drag across GPUs and time. Or Tab to the timeline, move with the arrows, extend with Shift, and press Enter.");
  main.append(h("div.bar", null, h("h1", null, "Timeline"), controls), range, charts, status, how, heading("Bookings", book), list);
  const selection = new Selection(charts, status, () => view, (chosen) => askToBook(view.hosts, chosen));

  poll(signal, 3, charts, async () => {
    const seconds = Number(span.value);
    const reply = await get("timeline", { span: seconds, before: Math.round(seconds * (PAST_PART - shift / 2)) }, LONG_PATIENCE);
    view = { ...reply, slot: SCALES[seconds][1] };
    book.disabled = false;
    update(range, `From ${period(view.since, view.since + view.span)}`);
    update(charts, view.problems.map((text) => h("p.problem", null, text)), view.hosts.map((host) => chart(view, host)), key(view));
    update(list, bookingTable(view.hosts.flatMap((host) => host.bookings)));
    selection.draw();
  });
}
