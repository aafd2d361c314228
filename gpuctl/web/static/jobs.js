// Tables of jobs, and their buttons.

import { post } from "./api.js";
import { h, problem, update } from "./dom.js";
import { duration, moment, percent } from "./format.js";

const MOVES = { first: ["⤒", "to the front"], up: ["↑", "up"], down: ["↓", "down"], last: ["⤓", "to the end"] };
let fading;

export function toast(...content) {
  const box = document.getElementById("toast");
  update(box, content);
  clearTimeout(fading);
  fading = setTimeout(() => update(box), 8000);
}

export const jobLink = (ref, text = `#${ref}`) => h("a", { href: `#/job/${ref}` }, text);
export const badge = (state, text = state) => h(`span.badge.${state}`, null, text);
export const idleBadge = (job) => job.idle && badge("idle", `idle ${duration(job.idle)}`);
export const what = (job) => job.name ?? job.command;

export function stateBadge(job) {
  const status = job.state === "failed" && (job.exit_code ?? (job.signal && `signal ${job.signal}`));
  const text = job.shown_state ?? job.state; // such as "resuming 70%"; a task in a sweep's list has only its state
  return badge(text.split(" ")[0], status ? `failed ${status}` : text);
}

export const timeRun = (job, now) => Math.max(0, (job.ended ?? now) - job.started - job.time_suspended);

function button(job, action, text, label = `${text} job ${job.ref}`) {
  const key = action === "unhold" ? "hold" : action; // one button, so that it keeps the focus
  return h("button", { "data-key": key, "data-action": action, "data-job": job.ref, "aria-label": label, title: label }, text);
}

export function actions(job) {
  if (!job.mine) return [];
  if (job.ended) return [job.kind === "submit" && button(job, "retry", "Retry")];
  const movable = job.place && !job.ref.includes(".");
  return [
    movable && Object.entries(MOVES).map(([to, [sign, words]]) => button(job, to, sign, `Move job ${job.ref} ${words}`)),
    job.state === "queued" && button(job, "hold", "Hold"),
    job.state === "held" && button(job, "unhold", "Let go"),
    job.state !== "ending" && button(job, "cancel", "Cancel"),
  ];
}

function confirmed(question) {
  const dialog = document.querySelector("dialog");
  update(document.getElementById("question"), question);
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(dialog.returnValue), { once: true }));
}

function afterCancel({ state, was_live, cannot_save }) {
  if (!was_live) return "had ended already";
  if (cannot_save?.length) return `is ending. Suspended, and so with no chance to save: ${cannot_save.join(", ")}`;
  return ["queued", "running", "ending"].includes(state) ? "is ending" : `is ${state}`;
}

const underWay = new Set(); // a double click must not retry twice

document.addEventListener("click", async (event) => {
  const { action, job } = event.target.closest("[data-action]")?.dataset ?? {};
  if (!action || underWay.has(job) || (event.detail > 1 && !(action in MOVES))) return;
  if (action === "cancel" && !(await confirmed(`Cancel job ${job}?`))) return;
  underWay.add(job);
  try {
    const reply = await post(`jobs/${job}/${action}`);
    if (action === "retry") toast(`Job ${job} is queued again as `, jobLink(reply.job, `job ${reply.job}`), reply.said.map((line) => h("div", null, line)));
    if (action === "cancel") toast(`Job ${job} ${afterCancel(reply)}`);
    if (action in MOVES && reply.place) toast(`${reply.started ? "The next task of job" : "Job"} ${job} has place ${reply.place} in the queue`);
  } catch (error) {
    toast(problem(error));
  } finally {
    underWay.delete(job);
  }
});

function row(job, now) {
  const waited = job.ended ? null : now - job.submitted;
  const time = job.started ? timeRun(job, now) : waited;
  const begun = job.tasks && job.started;
  const place = job.place && (begun ? `next task at place ${job.place}` : job.place === 1 ? "next" : `place ${job.place}`);
  const reason = job.state !== "done" && !(job.tasks && job.gpus.length) && job.reason;
  const details = [
    job.progress, place && job.place_is_guess ? `${place} (a guess)` : place, reason,
    job.estimate && `should start by ${moment(job.estimate + 59)}`,
    job.ended && job.use !== null && `${percent(job.use)} use`,
    job.ended && `ended ${moment(job.ended)}`,
  ];
  return h(job.mine ? "tr.mine" : "tr", { "data-key": job.ref },
    h("td", null, jobLink(job.ref, job.ref)),
    h("td", null, job.user),
    h("td", null, stateBadge(job), " ", idleBadge(job)),
    h("td", { "data-label": job.gpus.length ? "GPU" : null }, job.gpus.join(",") || (job.ended || job.started ? "–" : `need ${job.wanted}`)),
    h("td", null, time === null ? "–" : duration(time)),
    h("td.what", null,
      h(job.name ? "div.cut" : "div.cut.code", { title: job.command }, what(job)),
      h("div.dim", null, details.filter(Boolean).join(" · "))),
    h("td.actions", null, actions(job)));
}

export function jobTable(label, jobs, now) {
  const heads = ["Job", "User", "State", "GPUs", "Time", "Command"].map((text) => h("th", { scope: "col" }, text));
  return h("table.jobs", { "aria-label": label },
    h("thead", null, h("tr", null, heads, h("th", { scope: "col", "aria-label": "Actions" }))),
    h("tbody", null, jobs.map((job) => row(job, now))));
}
