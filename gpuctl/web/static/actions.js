// What a job's buttons do.

import { post } from "./api.js";
import { ask } from "./forms.js";
import { MOVES } from "./jobs.js";
import { askToRetry } from "./retry.js";
import { toast, toastRefusal } from "./toast.js";

function afterCancel({ state, was_live, cannot_save }) {
  if (!was_live) return "had ended already";
  if (cannot_save?.length) return `is ending. Suspended, and so with no chance to save: ${cannot_save.join(", ")}`;
  return ["queued", "running", "ending"].includes(state) ? "is ending" : `is ${state}`;
}

function askToCancel(job) {
  const act = async () => toast(`Job ${job} ${afterCancel(await post(`jobs/${job}/cancel`))}`);
  ask({ title: `Cancel job ${job}?`, yes: "End it", no: "Keep it", isRisky: true, act });
}

async function doAtOnce(job, action) {
  const reply = await post(`jobs/${job}/${action}`);
  if (action === "suspend") toast(`Job ${job} is being suspended. Its GPU state moves to RAM.`, reply.said);
  if (action === "resume") toast(`Job ${job} goes on as soon as its GPU is free.`, reply.said);
  if (action in MOVES && reply.place) toast(`${reply.started ? "The next task of job" : "Job"} ${job} has place ${reply.place} in the queue`);
}

const underWay = new Set();

export async function onClick(event) {
  const { action, job, fields } = event.target.closest("[data-action]")?.dataset ?? {};
  const isDoubleClick = event.detail > 1 && !(action in MOVES);
  if (!action || underWay.has(job) || isDoubleClick) return;
  underWay.add(job);
  try {
    if (action === "cancel") askToCancel(job);
    else if (action === "retry") await askToRetry(job, JSON.parse(fields ?? "{}"));
    else await doAtOnce(job, action);
  } catch (error) {
    if (error instanceof Error) throw error;
    toastRefusal(error);
  } finally {
    underWay.delete(job);
  }
}
