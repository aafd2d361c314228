// A sweep's tasks as a table of their values: failures first, by cause, then those that run, then the rest.

import { h, heading } from "./dom.js";
import { count, duration } from "./format.js";
import { badge, buttons, headRow, jobLink, jobLinks, paramsText, stateBadge, timeRun } from "./jobs.js";

export function remedyButton({ remedy }, text, label) {
  if (!remedy) return null;
  const data = { "data-action": "retry", "data-job": remedy.job, "data-fields": JSON.stringify(remedy.fields) };
  return h("button", { ...data, "aria-label": label }, text);
}

// `retry` is the job that has mended the task or is running it again, if there is one.
function taskState(task, retry) {
  if (!retry) return stateBadge(task);
  const outcome = retry.is_mended ? badge("done", "mended") : badge("running", "being retried");
  return [outcome, " by ", jobLinks([retry.job])];
}

function taskRow(task, names, now, retry) {
  const values = names.map((name) => h("td.code.value", { "data-label": name, title: task.params[name] }, task.params[name]));
  return h("tr", { "data-key": task.ref },
    h("td", null, jobLink(task.ref, task.ref)),
    h("td", null, taskState(task, retry)),
    values,
    h("td", null, task.started ? duration(timeRun(task, now)) : "–"),
    h("td.what", null, h(names.length ? "div.cut.code.dim.repeated" : "div.cut.code", { title: task.command }, task.command)),
    h("td.actions", null, task.state !== "done" && !retry && buttons(task)));
}

function causeHeading(group) {
  const alike = paramsText(group.alike);
  const remarks = [count(group.count, "task"), alike && `all with ${alike}`, group.advice];
  if (group.count > group.rows.length) remarks.push(`the first ${group.rows.length} are shown here`);
  return [
    h("div", null, h("strong", null, group.title), h("div.dim", null, remarks.filter(Boolean).join(" · "))),
    remedyButton(group, "Retry these", `Retry these: ${group.title}`),
  ];
}

function failureRemarks(job) {
  const { summary, other_causes, shares_one_log, under_way } = job.failures;
  return [
    h("p", null, summary, under_way.length > 0 && [". See ", jobLinks(under_way)]),
    other_causes > 0 && h("p.dim", null, `gpuctl show ${job.ref} --json lists ${count(other_causes, "more cause")}.`),
    shares_one_log && h("p.dim", null, "The tasks share one log, so their errors cannot be told apart. Put {task} in its name."),
  ];
}

function progressBar(job) {
  const parts = ["done", "failed", "cancelled", "running"].map((state) =>
    h(`div.${state}`, { style: `width:${(100 * job.tasks[state]) / job.tasks.total}%` }));
  return h("div.progress", { role: "img", "aria-label": job.progress }, parts);
}

export function sweepView(job) {
  const names = job.tasks.params ?? [];
  const titles = ["Task", "State", ...names, "Time", "Command"];

  const section = (spec, key, title, tasks) =>
    tasks.length > 0 &&
    h(spec, { "data-key": key },
      title && h("tr.group", null, h("th", { colspan: titles.length + 1, scope: "rowgroup" }, h("div.bar", null, title))),
      tasks.map((task) => taskRow(task, names, job.now, job.failures?.retried[task.task])));

  const groups = job.failures?.groups ?? [];
  const above = new Set([...groups.flatMap((group) => group.rows), ...job.listed.running].map((task) => task.task));
  const others = job.listed.rows.filter((task) => !above.has(task.task));
  return [
    heading("Tasks", h("span", null, job.progress)),
    progressBar(job),
    h("div", null, job.failures && failureRemarks(job)),
    h("div.scrolls", null, h("table.jobs.tasks", { "aria-label": "Tasks" },
      headRow(titles),
      groups.map((group) => section("tbody.cause", `${group.rows[0].ref} failed`, causeHeading(group), group.rows)),
      section("tbody", "running", h("strong", null, "Running"), job.listed.running),
      section("tbody", "others", above.size > 0 && h("strong", null, "The others"), others))),
  ];
}
