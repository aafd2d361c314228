// One job: how it stands, its log, its GPUs and its events.

import { get, poll } from "./api.js";
import { empty, h, heading, update } from "./dom.js";
import { count, moment, size } from "./format.js";
import { actions, idleBadge, jobLink, stateBadge, what } from "./jobs.js";
import { logView } from "./log.js";
import { plot } from "./plot.js";

const SHOWN_ABOVE = ["job", "state", "reason"];

function taskLinks(job) {
  const links = job.listed.map((each) =>
    h("a", { href: `#/job/${job.id}.${each.task}`, "data-key": `${each.task}` }, each.task, " ", stateBadge(each)));
  const unlisted = job.tasks.total - links.length;
  const rest = unlisted > 0 &&
    h("p.dim", null, `And ${count(unlisted, "more task")}. For one of them, end this page's address with ${job.id}.NUMBER`);
  const ended = job.tasks.total - job.tasks.waiting - job.tasks.running;
  return [
    heading("Tasks", h("span", null, job.progress)),
    h("progress", { max: job.tasks.total, value: ended, "aria-label": "Tasks that have ended" }),
    h("div.tasks", null, links), rest,
  ];
}

function plots(job, gpus, trends) {
  if (!job.stints.length) return empty(job.ended ? "It held no GPU." : "It holds no GPU yet.");
  const [since, until] = [job.stints[0].begun, job.stints.at(-1).ended];
  const figures = gpus.flatMap((gpu) => {
    // MIG slices have the index of their card, and only those of the latest attempt are known by UUID.
    const held = (stint) => (gpu.slice === null ? !gpu.sliced : job.uuids.includes(gpu.uuid) && stint.ended > job.started);
    const own = job.stints.filter((stint) => stint.gpus.includes(gpu.index) && held(stint));
    const isOwn = (at) => own.some((s) => s.begun < trends.begin + (at + 1) * trends.step && trends.begin + at * trends.step < s.ended);
    const series = Object.entries(trends?.gpus[gpu.uuid] ?? {}).map(([name, values]) => [name, values.map((v, at) => (isOwn(at) ? v : null))]);
    if (!series.some(([, values]) => values.some((value) => value !== null))) return [];
    return h("div.card", { "data-key": gpu.uuid },
      h("div.bar.figures", null, h("strong", null, `GPU ${gpu.label}`), h("span.key.use", null, "use"),
        h("span.key.memory", null, `memory, of ${size(gpu.memory_total)}`)),
      plot(gpu, { ...trends, gpus: { [gpu.uuid]: Object.fromEntries(series) } }, since, Math.max(until, since + 1)),
      h("div.bar.dim", null, h("span", null, moment(since, true)), h("span", null, moment(until, true))));
  });
  return figures.length ? h("div.cards.large", null, figures) : empty("No readings of that time are kept: they last eight days, or until gpud restarts.");
}

export function jobPage(main, signal, shell, ref) {
  const [top, middle, graphs, bottom] = ["div", "div", "div", "div.halves"].map((spec) => h(spec));
  let [job, trends, gpus] = [null, null, []];
  top.append(h("h1", null, `Job ${ref}`));
  main.append(top, middle, graphs, bottom);
  shell.onview = (view) => (gpus = view.gpus);

  poll(signal, 1, top, async () => {
    const first = !job;
    job = await get(`jobs/${ref}`);
    const place = job.place && `${job.tasks && job.started ? "Its next task has place" : "Place"} ${job.place} in the queue`;
    update(top,
      h("div.bar", null, h("h1", null, `Job ${job.ref} `, stateBadge(job), " ", idleBadge(job)), h("div.actions", null, actions(job))),
      h(job.name ? "p.cut" : "p.cut.code", null, what(job)),
      h("p.reason", null, [place, job.reason].filter(Boolean).join(": ")),
      job.sweep && h("p", null, "A task of ", jobLink(job.sweep, `sweep ${job.sweep}`)),
      job.tasks && taskLinks(job));
    if (first && !job.log?.includes("{task}")) {
      const why = job.kind === "submit" ? `Only ${job.user} can read its log.` : "Only a submitted job has a log.";
      middle.append(...(job.log ? logView(ref, signal, () => job) : [heading("Log"), empty(why)]));
    }
    const facts = job.facts.filter(([label]) => !SHOWN_ABOVE.includes(label) && !(label === "name" && job.name));
    update(bottom,
      h("section", null, heading("Details"), h("dl", null, facts.map(([label, text]) => [h("dt", null, label), h("dd", null, text)]))),
      h("section", null, heading("Events"),
        job.events.length > 200 && h("p.dim", null, "These are the last 200. `gpuctl events` has all."),
        h("dl", null, job.events.slice(-200).map((event) => [h("dt", null, moment(event.time, true)), h("dd", null, event.text)]))));
    if (job.stints.length) {
      trends = await get("trends", { since: Math.floor(job.stints[0].begun), until: job.ended && Math.ceil(job.ended) });
    }
    update(graphs, !job.tasks && [heading("GPUs"), plots(job, gpus, trends)]);
  });
}
