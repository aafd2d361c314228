// How many GPU-hours each user held, and how much of that they used.

import { get, LONG_PATIENCE, poll, refresh } from "./api.js";
import { chooser, empty, h, update } from "./dom.js";
import { dayOfDate, duration, hours, percent, period } from "./format.js";
import { colour, legend } from "./users.js";

const PERIODS = { Today: "today", "7 days": "7d", "30 days": "30d", "90 days": "90d" };
const known = (value, show) => (value === null ? "–" : show(value));

function userRow(name, bar, row) {
  const figures = [row.gpu_seconds, row.gpu_seconds_used, row.gpu_seconds_idle, row.gpu_seconds_unleased].map((each) => known(each, hours));
  const cells = [name, bar, ...figures, row.jobs, known(row.mean_wait, duration), known(row.energy, (joules) => (joules / 3.6e6).toFixed(1))];
  return h("tr", null, cells.map((cell) => h("td", null, cell)));
}

function byUser({ users, total }) {
  const most = Math.max(...users.map((row) => row.gpu_seconds), 1e-9);
  const heads = ["User", "Used, of held", "Held", "Used", "Idle", "No lease", "Jobs", "Mean wait", "kWh"];
  const rows = users.toSorted((a, b) => b.gpu_seconds - a.gpu_seconds).map((row) => {
    const use = row.gpu_seconds_used && row.gpu_seconds_used / (row.gpu_seconds || 1);
    const style = `${colour(row.user)};width:${(100 * row.gpu_seconds) / most}%`;
    return userRow(row.user, h("div.hours", { style, title: `${percent(use)} used` }, h("div", { style: `width:${100 * use}%` })), row);
  });
  return h("table.report", { "aria-label": "GPU-hours by user" },
    h("thead", null, h("tr", null, heads.map((text) => h("th", { scope: "col" }, text)))),
    h("tbody", null, rows),
    users.length > 1 && h("tfoot", null, userRow("Total", null, total)));
}

function byDay(report) {
  const days = report.dates.map((date) => {
    const rows = report.days.filter((row) => row.period === date);
    return { name: dayOfDate(date), rows, total: rows.reduce((sum, row) => sum + row.gpu_seconds, 0) };
  });
  const most = Math.max(...days.map((each) => each.total), 1e-9);
  const columns = days.map(({ name, rows }) => {
    const title = `${name}: ${rows.map((row) => `${row.user} ${hours(row.gpu_seconds)}`).join(", ") || "none"}`;
    const parts = rows.map((row) => h("div", { style: `${colour(row.user)};height:${(100 * row.gpu_seconds) / most}%` }));
    return h("div", { title, role: "img", "aria-label": title }, parts);
  });
  return h("div.card", null,
    h("div.bar", null, h("h3", null, "GPU-hours held, by day"), h("span.dim", null, `at most ${hours(most)}`)),
    h("div.columns", null, columns),
    h("div.bar.dim", null, h("span", null, days[0].name), h("span", null, days.at(-1).name)),
    legend(report.days.map((row) => row.user)));
}

export function usagePage(main, signal) {
  const choice = chooser("Period", "period", PERIODS, "30d", refresh);
  const charts = h("div", null, empty("Loading…"));
  main.append(h("div.bar", null, h("h1", null, "GPU-hours"), choice), charts);
  poll(signal, 2, charts, async () => {
    const since = choice.value;
    const report = await get("report", { since }, LONG_PATIENCE).catch((error) => {
      throw error.code === "away" ? { ...error, code: "refused" } : error; // of a pool, the other hosts may still answer
    });
    update(charts,
      h("p.dim.period", null, `From ${period(report.since, report.now)}, as in `, h("code", null, `gpuctl report --since ${since}`)),
      report.users.length ? [byUser(report), report.dates.length > 1 && byDay(report)] : empty("No job ran in that time."));
  });
}
