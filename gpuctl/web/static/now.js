// The first page: a card for each GPU, the jobs that run or wait, and those that have just ended.

import { get, poll, refresh } from "./api.js";
import { chooser, empty, h, heading, update } from "./dom.js";
import { count, duration, moment, size } from "./format.js";
import { badge, idleBadge, jobLink, jobTable, timeLeft, timeRun, what } from "./jobs.js";
import { Pager } from "./pager.js";
import { plot } from "./plot.js";

const SPANS = { "5 minutes": 300, "30 minutes": 1800, "8 hours": 28800, "A day": 86400, "A week": 604800 };

function nextBooking({ next_booking: booking }, now) {
  if (!booking) return null;
  const purpose = booking.user ? `booked for ${booking.user}` : "maintenance";
  return h("li.booked", null, `${purpose} from ${moment(booking.begins)}, in ${duration(booking.begins - now)}`);
}

function tenants(gpu, now) {
  const holders = gpu.holders.map((job) =>
    h("li", null,
      h("div", null, h("strong", null, job.user), " ", jobLink(job.ref), " ",
        h("span.dim", null, job.started ? duration(timeRun(job, now)) : "starting", timeLeft(job) && `, ${timeLeft(job)}`), " ", idleBadge(job)),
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
  return [holders, named, strangers.length > 3 && h("li.dim", null, `${strangers.length - 3} more`), reason, suspended, nextBooking(gpu, now)];
}

function card(gpu, now, trends, span) {
  return h("article.card", { "data-key": gpu.uuid, "aria-label": `GPU ${gpu.label}${gpu.target ? ` of ${gpu.target}` : ""}` },
    h("div.bar", null, h("h3", null, `GPU ${gpu.label} `, h("span.dim", { title: gpu.name }, gpu.model)), badge(gpu.state)),
    h("div.bar.figures", null,
      h("span.key.use", null, `use ${gpu.utilization ?? "?"}${gpu.utilization === null ? "" : "%"}`),
      h("span.key.memory", null, `memory ${gpu.memory_total ? `${size(gpu.memory_used)} of ${size(gpu.memory_total)}` : "?"}`)),
    plot(gpu, trends, now - span, now),
    h("ul", null, tenants(gpu, now)));
}

function hostSection(view, { target, problem }, trends, span) {
  const gpus = view.gpus.filter((gpu) => (gpu.target ?? null) === target);
  return h("section", { "data-key": target ?? "here", "aria-label": target },
    view.hosts.length > 1 && heading(target, h("span.dim", null, problem ? "unknown" : freeCounts(gpus).join(" · "))),
    problem ? h("p.problem", null, problem) : h("div.cards", null, gpus.map((gpu) => card(gpu, view.now, trends[target ?? ""], span))));
}

// A MIG slice is no GPU, and a GPU that is cut into slices cannot be had whole.
function freeCounts(gpus) {
  const [whole, slices] = [gpus.filter((gpu) => gpu.slice === null && !gpu.sliced), gpus.filter((gpu) => gpu.slice !== null)];
  const free = (some, noun) => `${some.filter((gpu) => gpu.state === "free").length} of ${count(some.length, noun)} free`;
  return [(whole.length || !slices.length) && free(whole, "GPU"), slices.length && free(slices, "MIG slice")].filter(Boolean);
}

export function summary(view) {
  const idle = view.gpus.filter((gpu) => gpu.holders.some((job) => job.idle)).length;
  const unknown = view.hosts.filter((host) => host.problem).length;
  const parts = [
    ...freeCounts(view.gpus), idle && `${idle} held but idle`, `${view.waiting.toLocaleString("en")} waiting`,
    unknown && `${count(unknown, "host")} unknown`,
  ];
  return parts.filter(Boolean).join(" · ");
}

export function nowPage(main, signal, shell) {
  let [view, trends] = [null, {}];
  const [queuePager, endedPager] = [new Pager("waiting jobs"), new Pager("ended jobs")];
  const restart = () => [queuePager, endedPager].forEach((pager) => pager.turnTo(0));
  const span = chooser("Time shown in the plots", "span", SPANS, 300, refresh);
  const whose = chooser("Whose jobs", "whose", { "Everyone's": "all", Mine: "mine" }, "all", restart);
  const [title, notes, cards, live, recent] = ["h1", "div.notes", "div", "div", "div"].map((spec) => h(spec));
  title.append("Loading…");
  main.append(h("div.bar", null, title, span), notes, cards, heading("Running and waiting", whose), live, queuePager.node,
    heading("Ended"), recent, endedPager.node);

  const drawCards = () => view && update(cards, view.hosts.map((host) => hostSection(view, host, trends, Number(span.value))));
  shell.wanted = () => ({ mine: whose.value === "mine", skip: queuePager.skip });
  shell.onview = (latest) => {
    view = latest;
    if (queuePager.skip && !view.jobs.some((job) => !job.started)) queuePager.turnTo(0);
    update(title, summary(view));
    update(notes, view.notes.map((note) => h(note.startsWith("warning") ? "p.problem" : "p.dim", null, note)));
    drawCards();
    const invitation = empty(whose.value === "mine" ? "You have no jobs. " : "Nothing runs or waits. ", h("a", { href: "#/submit" }, "Submit a job"));
    update(live, view.jobs.length ? jobTable("Running and waiting", view.jobs, view.now) : invitation);
    queuePager.show(view.page, view.more > 0, `${view.more.toLocaleString("en")} more behind these`);
  };
  poll(signal, 2, null, async () => {
    trends = await get("trends", { span: span.value });
    drawCards();
  });
  poll(signal, 2, recent, async () => {
    const ended = await get("recent", { mine: whose.value === "mine", skip: endedPager.skip });
    update(recent, ended.jobs.length ? jobTable("Ended", ended.jobs) : empty("No job has ended yet."));
    endedPager.show(ended.page, ended.more);
  });
}
