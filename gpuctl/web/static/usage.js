// Who held which GPU, and how much of what they held they used.

import { get, poll, refresh } from "./api.js";
import { chooser, empty, h, heading, update } from "./dom.js";
import { count, day, duration, hours, isoDay, moment, percent } from "./format.js";

const SPANS = { "An hour": 3600, "8 hours": 28800, "A day": 86400, "A week": 604800 };
const DAYS = { Today: 1, "7 days": 7, "30 days": 30, "90 days": 90 };
const [COLOURS, REPORT_PATIENCE] = [10, 300000];

// In the order of first sight, so that up to ten people differ, and nobody's changes while the page is open.
const seen = [];
function colour(user) {
  if (!seen.includes(user)) seen.push(user);
  return `--own:var(--user-${seen.indexOf(user) % COLOURS})`;
}

const legend = (users) => h("div.legend", null, [...new Set(users)].sort().map((user) => h("span.key", { style: colour(user) }, user)));

function lane(gpu, view) {
  const place = (time) => (100 * (Math.max(time, view.since) - view.since)) / (view.now - view.since);
  const rows = []; // when each row is free again: sharers lie one above the other
  const bars = view.bars.filter((bar) => bar.gpu === gpu).map((bar) => {
    const free = rows.findIndex((until) => until <= bar.begun);
    const row = free < 0 ? rows.length : free;
    rows[row] = bar.ended;
    const about = bar.jobs > 1 ? count(bar.jobs, "short job") : `#${bar.job} ${bar.what}`;
    const use = bar.use === null ? "" : `, ${percent(bar.use)} use`;
    const title = `${bar.user}, ${about}, ${moment(bar.begun)} to ${moment(bar.ended)}${use}`;
    const style = `${colour(bar.user)};--row:${row};right:${100 - place(bar.ended)}%;width:${place(bar.ended) - place(bar.begun)}%`;
    return h("a", { href: `#/job/${bar.job}`, title, "aria-label": title, style }, h("span", null, `${bar.user} ${about}`));
  });
  return [h("span.dim", null, `GPU ${gpu}`), h("div.lane", { style: `--rows:${rows.length || 1}` }, bars)];
}

function timeline(view) {
  if (!view.bars.length) return empty("Nobody held a GPU in that time.");
  const ticks = [0, 1, 2, 3].map((n) => h("span", null, moment(view.since + (n * (view.now - view.since)) / 4)));
  return h("div.card", null,
    h("div.timeline", null, view.gpus.map((gpu) => lane(gpu, view)), h("span"), h("div.bar.dim.ticks", null, ticks, h("span", null, "now"))),
    legend(view.bars.map((bar) => bar.user)),
    view.cut && h("p.dim", null, "There were more jobs than can be drawn, so the oldest are left out."));
}

function byUser(rows) {
  const most = Math.max(...rows.map((row) => row.gpu_seconds), 1e-9);
  const known = (value, show) => (value === null ? "–" : show(value));
  const heads = ["User", "Used, of held", "Held", "Used", "Jobs", "Mean wait", "kWh"];
  return h("table.report", { "aria-label": "GPU-hours by user" },
    h("thead", null, h("tr", null, heads.map((text) => h("th", { scope: "col" }, text)))),
    h("tbody", null, rows.toSorted((a, b) => b.gpu_seconds - a.gpu_seconds).map((row) => {
      const use = row.gpu_seconds_used && row.gpu_seconds_used / (row.gpu_seconds || 1);
      const bar = h("div.held", { style: `${colour(row.user)};width:${(100 * row.gpu_seconds) / most}%`, title: `${percent(use)} used` },
        h("div", { style: `width:${100 * use}%` }));
      const cells = [row.user, bar, hours(row.gpu_seconds), known(row.gpu_seconds_used, hours), row.jobs,
        known(row.mean_wait, duration), known(row.energy, (joules) => (joules / 3.6e6).toFixed(1))];
      return h("tr", null, cells.map((cell) => h("td", null, cell)));
    })));
}

function byDay(report, number) {
  // The days are the server's, whose time zone may not be the browser's.
  const days = Array.from({ length: number }, (_, at) => {
    const date = new Date(`${report.first}T12:00`);
    date.setDate(date.getDate() + at);
    const rows = report.days.filter((row) => row.period === isoDay(date));
    return { date, rows, total: rows.reduce((sum, row) => sum + row.gpu_seconds, 0) };
  });
  const most = Math.max(...days.map((each) => each.total), 1e-9);
  const columns = days.map(({ date, rows }) => {
    const title = `${day(date)}: ${rows.map((row) => `${row.user} ${hours(row.gpu_seconds)}`).join(", ") || "none"}`;
    const parts = rows.map((row) => h("div", { style: `${colour(row.user)};height:${(100 * row.gpu_seconds) / most}%` }));
    return h("div", { title, role: "img", "aria-label": title }, parts);
  });
  return h("div.card", null,
    h("div.bar", null, h("h3", null, "GPU-hours held, by day"), h("span.dim", null, `at most ${hours(most)}`)),
    h("div.columns", null, columns),
    h("div.bar.dim", null, h("span", null, day(days[0].date)), h("span", null, day(days.at(-1).date))),
    legend(report.days.map((row) => row.user)));
}

export function usagePage(main, signal) {
  const span = chooser("Time shown in the timeline", "timeline", SPANS, 28800, refresh);
  const days = chooser("Days in the report", "days", DAYS, 7, refresh);
  const [lanes, charts] = [h("div", null, empty("Loading…")), h("div", null, empty("Loading…"))];
  main.append(h("h1", null, "Usage"), heading("Who held which GPU", span), lanes, heading("GPU-hours", days), charts);
  poll(signal, 5, lanes, async () => update(lanes, timeline(await get("timeline", { span: span.value }, REPORT_PATIENCE))));
  poll(signal, 300, charts, async () => {
    const number = Number(days.value);
    const report = await get("report", { days: number }, REPORT_PATIENCE);
    const drawn = report.users.length && [byUser(report.users), number > 1 && byDay(report, number)];
    update(charts, drawn || empty("No job ran in that time."));
  });
}
