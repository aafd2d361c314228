// Tables of jobs, and the pieces that they are made of.

import { h } from "./dom.js";
import { duration, moment, percent } from "./format.js";

export const MOVES = { first: ["⤒", "to the front"], up: ["↑", "up"], down: ["↓", "down"], last: ["⤓", "to the end"] };
const BUTTONS = { retry: "Retry", hold: "Hold", unhold: "Let go", suspend: "Suspend", resume: "Resume", cancel: "Cancel" };

export const jobLink = (ref, text = `#${ref}`) => h("a", { href: `#/job/${ref}` }, text);
export const jobLinks = (refs) => refs.map((ref, at) => [at > 0 && ", ", jobLink(ref, `job ${ref}`)]);
export const badge = (state, text = state) => h(`span.badge.${state}`, null, text);
export const idleBadge = (job) => job.idle && badge("idle", `idle ${duration(job.idle)}`);
export const what = (job) => job.name ?? job.command;
export const paramsText = (params) => Object.entries(params).map(([name, value]) => `${name}=${value}`).join(" ");
export const timeRun = (job, now) => Math.max(0, (job.ended ?? now) - job.started - job.time_suspended);
export const timeLeft = (job) => job.time_left !== null && `${duration(job.time_left)} left`;

function stateText(job) {
  if (job.lingering) return "running, containers only";
  if (job.state !== "failed") return job.shown_state; // such as "resuming 70%"
  if (job.tasks) return `${job.tasks.failed} of ${job.tasks.total} failed`;
  if (job.signal) return `failed, signal ${job.signal}`;
  return job.exit_code ? `failed, exit ${job.exit_code}` : "failed";
}

export const stateBadge = (job) => badge(job.shown_state.split(" ")[0], stateText(job));

// actions.js listens for these. A button and its opposite share a key, so that the focus stays.
function button(job, action, text, label = `${text} job ${job.ref}`) {
  const key = { unhold: "hold", resume: "suspend" }[action] ?? action;
  return h("button", { "data-key": key, "data-action": action, "data-job": job.ref, "aria-label": label, title: label }, text);
}

export function buttons(job) {
  const moves = Object.entries(MOVES).map(([to, [sign, words]]) => button(job, to, sign, `Move job ${job.ref} ${words}`));
  return job.actions.map((action) => (action === "move" ? moves : button(job, action, BUTTONS[action])));
}

function placeText(job) {
  if (!job.place) return null;
  const guess = job.place_is_guess ? " (a guess)" : "";
  if (job.tasks && job.started) return `next task at place ${job.place}${guess}`;
  return job.place === 1 ? `next${guess}` : `place ${job.place}${guess}`;
}

function details(job) {
  const hasReason = job.state !== "done" && !(job.tasks && job.gpus.length);
  const reasonCountsTasks = hasReason && job.started && job.ended; // as that of an ended sweep does
  const parts = [
    !reasonCountsTasks && job.progress,
    timeLeft(job),
    placeText(job),
    hasReason && job.reason,
    job.estimate && `should start by ${moment(job.estimate + 59)}`,
    job.ended && job.use !== null && `${percent(job.use)} use`,
    job.ended && `ended ${moment(job.ended)}`,
    job.retry_of && ["retry of ", jobLinks([job.retry_of])],
    job.retried_as.length > 0 && ["retried as ", jobLinks(job.retried_as)],
  ];
  return parts.filter(Boolean).map((part, at) => [at > 0 && " · ", part]);
}

function timeText(job, now) {
  if (job.started) return duration(timeRun(job, now));
  return job.ended ? "–" : duration(now - job.submitted);
}

function row(job, now) {
  const noGpus = job.ended || job.started ? "–" : `need ${job.wanted}`;
  return h(job.mine ? "tr.mine" : "tr", { "data-key": job.ref },
    h("td", null, jobLink(job.ref, job.ref)),
    h("td", null, job.user),
    h("td", null, stateBadge(job), " ", idleBadge(job)),
    h("td", { "data-label": job.gpus.length ? "GPU" : null }, job.gpus.join(",") || noGpus),
    h("td", null, timeText(job, now)),
    h("td.what", null,
      h("div.cut", { title: job.command }, job.name && `${job.name} `, h(job.name ? "span.code.dim" : "span.code", null, job.command)),
      h("div.dim.details", null, details(job))),
    h("td.actions", null, buttons(job)));
}

export const headRow = (titles) =>
  h("thead", null, h("tr", null, titles.map((text) => h("th", { scope: "col" }, text)), h("th", { scope: "col", "aria-label": "Actions" })));

export const jobTable = (label, jobs, now) =>
  h("table.jobs", { "aria-label": label },
    headRow(["Job", "User", "State", "GPUs", "Time", "Command"]),
    h("tbody", null, jobs.map((job) => row(job, now))));
