// The dialog that says what a retry would run, and takes changes to it.

import { get, LONG_PATIENCE, post } from "./api.js";
import { h } from "./dom.js";
import { count } from "./format.js";
import { ask, doubtBox, field, fill, flag } from "./forms.js";
import { jobLinks } from "./jobs.js";
import { toast } from "./toast.js";

const CHANGES = { gpus: "GPUs", type: "GPU type", gpu_mem: "GPU memory", time: "Time limit", cpus: "CPUs", ram: "RAM" };

function whatRuns({ job, left, unsuccessful, under_way }, cause) {
  const subject = job.tasks ? `the ${count(unsuccessful, "task")} that did not succeed` : "it";
  if (!unsuccessful) return `It succeeded. This runs ${job.tasks ? `all ${count(job.tasks.total, "task")}` : "it"} once more.`;
  if (!left && under_way.length) return ["It is being retried already, by ", jobLinks(under_way), `. This runs ${subject} once more.`];
  if (!left) return `A retry has mended it already. This runs ${subject} once more.`;
  if (!job.tasks) return "This runs it again, as a new job behind your others.";
  const which = cause ? "with this cause" : "still to be mended";
  return `This runs ${count(left, "task")} of ${job.tasks.total} again: those ${which}.`;
}

function whatItFollows({ was_to_follow, after }) {
  if (!was_to_follow.length) return null;
  const next = after ? "It now follows the jobs below." : "Name a job for it to follow, or it starts by itself.";
  return [
    h("p", null, "It never ran, because it was to follow ", jobLinks(was_to_follow), `. ${next}`),
    field("after", "After jobs", "none"),
  ];
}

function whatItDrops({ job, dropped }) {
  const doubts = dropped.map((retry) => ({
    message: `This retry has the settings of job ${job.ref}, and drops the changes of job ${retry.job}: ${retry.changes}`,
    hint: ["To keep them, give them again below, or retry ", jobLinks([retry.job]), " instead."],
  }));
  return doubts.length > 0 && doubtBox(doubts);
}

// `suggested` has the changes that should mend a failure, and may have its `cause`.
export async function askToRetry(ref, suggested) {
  const plan = await get(`jobs/${ref}/retry`, { cause: suggested.cause }, LONG_PATIENCE);
  const again = !plan.left;
  const content = [
    h("p.code.cut", null, plan.job.command),
    h("p", null, whatRuns(plan, suggested.cause)),
    whatItDrops(plan),
    whatItFollows(plan),
    h("div.fields", null, Object.entries(CHANGES).map(([name, label]) => field(name, label, plan.asked_for[name] ?? "as before"))),
    field("env", "Variables", 'NAME=value or export NAME="a b", as in a shell', { rows: 2 }),
    flag("snapshot", plan.has_snapshot ? "Take a new snapshot, with the code as it is now" : "Take a snapshot of the code"),
    plan.has_dependants && flag("with_dependants", "Also queue the jobs that were to follow it"),
  ];

  async function act(fields) {
    const { jobs, said } = await post(`jobs/${ref}/retry`, { ...fields, cause: (!again && suggested.cause) || "", again });
    toast([`Job ${ref} is queued again as `, jobLinks(jobs.slice(0, 1))], said);
  }

  const retry = plan.job.tasks ? `Retry ${count(plan.left, "task")}` : "Retry";
  const form = ask({ title: `Retry job ${ref}`, content, yes: again ? "Run it again" : retry, isRisky: again, act });
  fill(form, { after: plan.after, with_dependants: true, ...suggested });
}
