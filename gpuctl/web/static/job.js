// One job: how it stands, its tasks or its log, its GPUs and its events.

import { get, LONG_PATIENCE, poll } from "./api.js";
import { empty, h, heading, update } from "./dom.js";
import { moment, size } from "./format.js";
import { buttons, idleBadge, jobLink, jobLinks, paramsText, stateBadge, what } from "./jobs.js";
import { logView } from "./log.js";
import { Pager } from "./pager.js";
import { plot } from "./plot.js";
import { remedyButton, sweepView } from "./sweep.js";

const SHOWN_ABOVE = ["job", "state", "reason", "start", "retry of", "retried as"];
const LISTS_OF_JOBS = ["after", "after any"];
const MAX_EVENTS = 200;

// The GPU's readings, with gaps where the job did not hold it. Its peaks are left out: they may be another job's.
function ownSeries(job, gpu, trends) {
  // MIG slices have the index of their card, and only those of the latest attempt are known by UUID.
  const held = (stint) => (gpu.slice === null ? !gpu.sliced : job.uuids.includes(gpu.uuid) && stint.ended > job.started);
  const own = job.stints.filter((stint) => stint.gpus.includes(gpu.index) && held(stint));
  const isOwn = (at) => own.some((s) => s.begun < trends.begin + (at + 1) * trends.step && trends.begin + at * trends.step < s.ended);
  const means = Object.entries(trends?.gpus[gpu.uuid] ?? {}).filter(([name]) => name !== "memory_peak");
  return means.map(([name, values]) => [name, values.map((v, at) => (isOwn(at) ? v : null))]);
}

const heldGpus = (job) => job.stints.some((stint) => stint.gpus.length > 0);

function plots(job, gpus, trends) {
  if (!job.wanted && !heldGpus(job)) return empty("It asked for no GPU.");
  if (!heldGpus(job)) return empty(job.ended ? "It held no GPU." : "It holds no GPU yet.");
  const [since, until] = [job.stints[0].begun, job.stints.at(-1).ended];
  const figures = gpus.filter((gpu) => (gpu.target ?? null) === job.target).flatMap((gpu) => {
    const series = ownSeries(job, gpu, trends);
    if (!series.some(([, values]) => values.some((value) => value !== null))) return [];
    return h("div.card", { "data-key": gpu.uuid },
      h("div.bar.figures", null, h("strong", null, `GPU ${gpu.label}`), h("span.key.use", null, "use"),
        h("span.key.memory", null, `memory, of ${size(gpu.memory_total)}`)),
      plot(gpu, { ...trends, gpus: { [gpu.uuid]: Object.fromEntries(series) } }, since, Math.max(until, since + 1)),
      h("div.bar.dim", null, h("span", null, moment(since, true)), h("span", null, moment(until, true))));
  });
  return figures.length ? h("div.cards.large", null, figures) : empty("No readings of that time are kept. They last eight days.");
}

function family(job) {
  const retries = job.retried_as.length ? job.retried_as : (job.failures?.retries_of_task ?? []);
  return [
    job.sweep && ["A task of ", jobLink(job.sweep, `sweep ${job.sweep}`), ". "],
    job.retry_of && ["A retry of ", jobLinks([job.retry_of]), ". "],
    retries.length > 0 && ["Retried as ", jobLinks(retries), ". "],
    job.failures?.is_mended && "A retry has succeeded.",
  ];
}

// What its log says, where that is more than its reason does.
function cause(job) {
  const [group] = job.failures?.groups ?? [];
  if (!group || job.state === "cancelled") return null;
  const [last] = group.rows;
  const hasChanges = Object.keys(group.remedy?.fields ?? {}).length > 0;
  if (last.ref === job.ref && group.title === job.reason && !hasChanges) return null;
  const title = last.ref === job.ref ? group.title : [jobLink(last.ref, `Job ${last.ref}`), ` failed too: ${group.title}`];
  return h("div.problem.bar", null,
    h("div", null, h("strong", null, title), h("div", null, group.advice)),
    hasChanges && remedyButton(group, "Retry with changes"));
}

function share(job) {
  const limit = new Map(job.facts).get("share");
  return limit && !job.ended && h("p.dim", null, `It shares a GPU. Its limit: ${limit}.`);
}

function summary(job) {
  const place = job.place && `${job.tasks && job.started ? "Its next task has place" : "Place"} ${job.place} in the queue`;
  const why = [place, job.reason].filter(Boolean).join(": ");
  return [
    h("div.bar", null, h("h1", null, `Job ${job.ref} `, stateBadge(job), " ", idleBadge(job)), h("div.actions", null, buttons(job))),
    h(job.name ? "p.cut" : "p.cut.code", null, what(job)),
    h("p.code", null, paramsText(job.params)),
    h("p.reason", null, [why, job.start].filter(Boolean).join("; ")),
    h("p.family", null, family(job)),
    h("div", null, share(job), !job.tasks && cause(job)),
  ];
}

function record(job) {
  const facts = job.facts.filter(([label]) => !SHOWN_ABOVE.includes(label) && !(label === "name" && job.name));
  const value = (label, text) => (LISTS_OF_JOBS.includes(label) ? jobLinks(text.split(",")) : text);
  const events = job.events.slice(-MAX_EVENTS).map((event) => [h("dt", null, moment(event.time, true)), h("dd", null, event.text)]);
  return [
    h("section", null, heading("Details"), h("dl", null, facts.map(([label, text]) => [h("dt", null, label), h("dd", null, value(label, text))]))),
    h("section", null, heading("Events"),
      job.events.length > MAX_EVENTS && h("p.dim", null, `These are the last ${MAX_EVENTS}. gpuctl events has all.`),
      h("dl", null, events)),
  ];
}

function logSection(job, signal, latest) {
  if (job.log && job.tasks && /\{[^{}]+\}/.test(job.log)) return []; // each task has its own
  if (job.log) return logView(job.ref, signal, latest);
  return [heading("Log"), empty(job.kind === "submit" ? `Only ${job.user} can read its log.` : "Only a submitted job has a log.")];
}

export function jobPage(main, signal, shell, ref) {
  const [top, tasks, log, graphs, bottom] = ["div", "div", "div", "div", "div.halves"].map((spec) => h(spec));
  const pager = new Pager("tasks");
  let [job, trends, gpus] = [null, null, []];
  top.append(h("h1", null, `Job ${ref}`));
  main.append(top, tasks, pager.node, log, graphs, bottom);
  shell.onview = (view) => (gpus = view.gpus);

  poll(signal, 1, top, async () => {
    const [isFirst, skip] = [!job, pager.skip];
    job = await get(`jobs/${ref}`, { skip }, LONG_PATIENCE);
    update(top, summary(job));
    if (job.tasks) {
      const last = Math.min(job.tasks.total, skip + job.listed.page);
      update(tasks, sweepView(job));
      pager.show(job.listed.page, last < job.tasks.total, `${skip + 1} to ${last} of ${job.tasks.total.toLocaleString("en")}`);
    }
    if (isFirst) log.append(...logSection(job, signal, () => job));
    update(bottom, record(job));
    if (heldGpus(job)) {
      const [since, until] = [Math.floor(job.stints[0].begun), job.ended && Math.ceil(job.ended)];
      trends = (await get("trends", { since, until, host: job.target }))[job.target ?? ""];
    }
    update(graphs, !job.tasks && [heading("GPUs"), plots(job, gpus, trends)]);
  });
}
