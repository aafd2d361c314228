// The first page: a card for each GPU, the jobs that run or wait, and those that have just ended.

import { get, poll, refresh } from "./api.js";
import { chooser, empty, h, heading, update } from "./dom.js";
import { count, duration, size } from "./format.js";
import { badge, idleBadge, jobLink, jobTable, timeRun, what } from "./jobs.js";
import { plot } from "./plot.js";

const SPANS = { "5 minutes": 300, "30 minutes": 1800, "8 hours": 28800, "A day": 86400, "A week": 604800 };

function tenants(gpu, now) {
  const holders = gpu.holders.map((job) =>
    h("li", null,
      h("div", null, h("strong", null, job.user), " ", jobLink(job.ref), " ",
        h("span.dim", null, job.started ? duration(timeRun(job, now)) : "starting"), " ", idleBadge(job)),
      h("div.cut.dim", { title: job.command }, what(job))));
  const suspended = gpu.suspended_jobs.map((job) =>
    h("li", null, h("strong", null, job.user), " ", jobLink(job.ref), " ", badge("suspended")));
  const strangers = gpu.processes.filter((each) => each.kind === "compute" && !gpu.jobs.includes(each.job));
  const named = strangers.slice(0, 3).map((each) => {
    const facts = [`pid ${each.pid}`, each.container && `container ${each.container}`, each.memory && size(each.memory)];
    const lease = each.job ? `job ${each.job}` : "no lease";
    return h("li", null, h("strong", null, each.user), " ", [...facts, lease].filter(Boolean).join(", "));
  });
  const reason = gpu.reason && !(gpu.state === "busy" && named.length) && h("li", null, gpu.reason);
  return [holders, named, strangers.length > 3 && h("li.dim", null, `${strangers.length - 3} more`), reason, suspended];
}

function card(gpu, now, trends, span) {
  return h("article.card", { "data-key": gpu.uuid, "aria-label": `GPU ${gpu.label}` },
    h("div.bar", null, h("h3", null, `GPU ${gpu.label} `, h("span.dim", { title: gpu.name }, gpu.model)), badge(gpu.state)),
    h("div.bar.figures", null,
      h("span.key.use", null, `use ${gpu.utilization ?? "?"}${gpu.utilization === null ? "" : "%"}`),
      h("span.key.memory", null, `memory ${gpu.memory_total ? `${size(gpu.memory_used)} of ${size(gpu.memory_total)}` : "?"}`)),
    plot(gpu, trends, now - span, now),
    h("ul", null, tenants(gpu, now)));
}

export function summary(view) {
  const gpus = view.gpus.filter((gpu) => !gpu.sliced);
  const free = gpus.filter((gpu) => gpu.state === "free").length;
  const idle = gpus.filter((gpu) => gpu.holders.some((job) => job.idle)).length;
  const parts = [`${free} of ${count(gpus.length, "GPU")} free`, idle && `${idle} held but idle`];
  return [...parts, `${view.waiting.toLocaleString("en")} waiting`].filter(Boolean).join(" · ");
}

function pager(label, back, forth) {
  const buttons = [["Previous", back], ["Next", forth]].map(([text, turn]) => {
    const onclick = () => {
      turn();
      refresh();
    };
    return h("button", { onclick, "aria-label": `${text} ${label}` }, text);
  });
  const words = h("span.dim");
  const node = h("div.bar.pager", { hidden: true }, words, buttons);
  const show = (canBack, canForth, text) => {
    [buttons[0].disabled, buttons[1].disabled, node.hidden] = [!canBack, !canForth, !canBack && !canForth];
    update(words, text);
  };
  return { node, show };
}

export function nowPage(main, signal, shell) {
  let [skip, view, trends, ended] = [0, null, null, []];
  const befores = [];
  const restart = () => {
    [skip, befores.length] = [0, 0];
    refresh();
  };
  const span = chooser("Time shown in the plots", "span", SPANS, 300, refresh);
  const whose = chooser("Whose jobs", "whose", { "Everyone's": "all", Mine: "mine" }, "all", restart);
  const queuePager = pager("waiting jobs", () => (skip = Math.max(0, skip - view.page)), () => (skip += view.page));
  const endedPager = pager("ended jobs", () => befores.pop(), () => befores.push(ended.at(-1).id));
  const [title, notes, cards, live, recent] = ["h1", "div.notes", "div.cards", "div", "div"].map((spec) => h(spec));
  title.append("Loading…");
  main.append(h("div.bar", null, title, span), notes, cards, heading("Running and waiting", whose), live, queuePager.node,
    heading("Ended"), recent, endedPager.node);

  const drawCards = () => view && update(cards, view.gpus.map((gpu) => card(gpu, view.now, trends, Number(span.value))));
  shell.wanted = () => ({ mine: whose.value === "mine", skip });
  shell.onview = (latest) => {
    view = latest;
    if (skip && !view.jobs.some((job) => !job.started)) restart();
    update(title, summary(view));
    update(notes, view.notes.map((note) => h(note.startsWith("warning") ? "p.problem" : "p.dim", null, note)));
    drawCards();
    const invitation = empty(whose.value === "mine" ? "You have no jobs. " : "Nothing runs or waits. ", h("a", { href: "#/submit" }, "Submit a job"));
    update(live, view.jobs.length ? jobTable("Running and waiting", view.jobs, view.now) : invitation);
    queuePager.show(skip, view.more, `${view.more.toLocaleString("en")} more behind these`);
  };
  poll(signal, 2, null, async () => {
    trends = await get("trends", { span: span.value });
    drawCards();
  });
  poll(signal, 2, recent, async () => {
    const page = await get("recent", { mine: whose.value === "mine", before: befores.at(-1) });
    ended = page.jobs;
    update(recent, ended.length ? jobTable("Ended", ended) : empty("No job has ended yet."));
    endedPager.show(befores.length, page.more, "");
  });
}
