// The form that submits commands. It keeps a draft, and its button says what will be queued.

import { get, post, send } from "./api.js";
import { h, stored, update } from "./dom.js";
import { count } from "./format.js";
import { doubtBox, field, fill, flag, inWordsOf, showRefusal, valuesOf } from "./forms.js";
import { jobLinks } from "./jobs.js";
import { toast, toastRefusal } from "./toast.js";
import { zoneNotice } from "./zone.js";

// These describe one batch, and are emptied once it is queued. The others are kept for the next.
const OF_ONE_BATCH = {
  commands: "", param: "", name: "", array: "", after: "", begin: "", output: "", max_failures: "", as_sweep: false, hold: false,
};
const PREVIEW_DELAY = 200;

const commonFields = () => [
  field("gpus", "GPUs", "1"), field("type", "GPU type", "any", { list: "types" }), field("gpu_mem", "GPU memory", "such as 20G"),
  field("time", "Time limit", "such as 1h30m"), field("name", "Name", "optional"),
];
const rareFields = () => [
  field("cpus", "CPUs", "such as 8"), field("ram", "RAM", "such as 32G"), field("array", "Tasks", "such as 0-99%4"),
  field("max_failures", "Hold after failures", "such as 5"), field("retries", "Retries", "0"),
  field("after", "After jobs", "such as 12,13"), field("begin", "Not before", "such as 22:00", { title: zoneNotice() }),
  field("notify", "Notify on", "start,end,fail"), field("output", "Log file", "optional"),
];
const rareFlags = () => [
  flag("as_sweep", "As one sweep"), flag("hold", "Hold at first"), flag("share", "Share a GPU"),
  flag("preemptible", "Preemptible"), flag("suspendable", "Suspendable"),
];

function request({ commands, folder, python, host, as_sweep, ...options }) {
  return { commands, folder, python, host, as_sweep, options };
}

function buttonText({ jobs, tasks }) {
  if (!tasks) return `Submit ${count(jobs, "job")}`;
  return `Submit ${jobs === 1 ? "a sweep" : count(jobs, "sweep")} of ${count(tasks, "task")}`;
}

const saved = (name) => JSON.parse(stored.get(name) ?? "{}");

export function submitPage(main, signal, shell) {
  const lists = { folders: h("datalist", { id: "folders" }), pythons: h("datalist", { id: "pythons" }) };
  const [types, outcome] = [h("datalist", { id: "types" }), h("div", { role: "alert" })];
  const button = h("button.primary", null, "Submit");
  const again = h("button", { type: "button", hidden: !stored.get("last"), onclick: () => restore(saved("last")) }, "Fill in the last one");
  const python = field("python", "Python environment", "the one that gpuctl web runs in", { list: "pythons" });
  const hosts = h("select", { name: "host" });
  const hostField = h("label", { hidden: true }, "Host", hosts);
  const rare = h("details", null, h("summary", null, "More options"), h("div.fields", null, rareFields()), h("div.flags", null, rareFlags()));
  const form = h("form.submit", null,
    field("commands", "Commands", "python train.py --lr {lr}", { rows: 5, required: true, wrap: "off" }),
    h("p.dim", null, "One shell command on each line. Each becomes a job, with the GPUs asked for below."),
    field("param", "Grid", "lr=1e-3,3e-4\nseed=0-4", { rows: 2, wrap: "off" }),
    h("p.dim", null, "Optional. One parameter on each line. The command runs for each combination, with its values in place of {lr}."),
    h("div.fields.wide", null, field("folder", "Folder", ".", { list: "folders" }), python, hostField),
    h("div.fields", null, commonFields()),
    flag("snapshot", "Snapshot: run the code as it is now, whatever I edit meanwhile"),
    rare, outcome, h("div", null, button, h("span.dim", null, " or Ctrl-Enter")), lists.folders, lists.pythons, types);
  let [isLocal, previewing] = [null, null];
  let doubted = null; // the form's values when doubts were last shown. Submit anyway holds only for those

  async function suggest() {
    if (!isLocal) return;
    const { folder } = valuesOf(form);
    const found = await get("places", { folder }).catch(() => null);
    if (!found || folder !== valuesOf(form).folder) return;
    if (!folder) form.elements.folder.placeholder = found.folder;
    for (const [name, list] of Object.entries(lists)) update(list, found[name].map((value) => h("option", { value })));
  }

  // Until the server has counted them, the button promises no number. A mistake is told when it is pressed.
  function preview() {
    update(button, "Submit");
    clearTimeout(previewing);
    const mine = (previewing = setTimeout(async () => {
      const counts = await send("preview", request(valuesOf(form))).catch(() => null);
      if (counts && mine === previewing) update(button, buttonText(counts));
    }, PREVIEW_DELAY));
  }

  function restore(values) {
    fill(form, values);
    rare.open = [...rare.querySelectorAll("[name]")].some((input) => values[input.name]);
    preview();
  }

  // Enter and Ctrl-Enter only check the form again, so that a key that is pressed twice does not pass over the doubts.
  function showDoubts(doubts, values) {
    if (signal.aborted) throw { message: `nothing was submitted: ${doubts[0].message}`, hint: doubts[0].hint };
    doubted = JSON.stringify(values);
    const anyway = h("button", { type: "button", onclick: () => trySubmit(doubted === JSON.stringify(valuesOf(form))) }, "Submit anyway");
    const choice = h("div.bar", null, h("span", null, "Nothing is queued yet."), anyway);
    outcome.replaceChildren(doubtBox(doubts.map((doubt) => inWordsOf(form, doubt)), choice));
    outcome.scrollIntoView({ block: "center" });
  }

  async function submit(isSure) {
    const values = valuesOf(form);
    const { doubts, jobs, said } = await post("jobs", { ...request(values), is_sure: isSure });
    if (doubts) return showDoubts(doubts, values);
    stored.set("last", JSON.stringify(values));
    if (stored.get("draft") === JSON.stringify(values)) stored.set("draft", JSON.stringify({ ...values, ...OF_ONE_BATCH }));
    toast(["Submitted ", jobs.length > 5 ? count(jobs.length, "job") : jobLinks(jobs)], said);
    if (!signal.aborted) location.hash = jobs.length === 1 ? `#/job/${jobs[0]}` : "#/";
  }

  const saveDraft = () => stored.set("draft", JSON.stringify(valuesOf(form)));

  async function trySubmit(isSure) {
    if (form.ariaBusy) return;
    form.ariaBusy = "true";
    saveDraft();
    update(outcome);
    try {
      await submit(isSure);
    } catch (error) {
      if (error instanceof Error) throw error;
      if (signal.aborted) toastRefusal(inWordsOf(form, error), h("a", { href: "#/submit" }, "Back to the form"));
      else showRefusal(outcome, inWordsOf(form, error));
    } finally {
      form.ariaBusy = null;
    }
  }

  form.addEventListener("input", (event) => {
    saveDraft();
    preview();
    if (event.target.name === "folder") suggest();
  });
  form.addEventListener("keydown", (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && form.requestSubmit());
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    trySubmit(false);
  });

  function showPlaces(targets) {
    isLocal = targets[0] === null;
    if (!isLocal) python.remove();
    hostField.hidden = targets.length < 2;
    hosts.append(h("option", { value: "" }, "Any"), ...(isLocal ? [] : targets).map((name) => h("option", null, name)));
    if (targets.includes(draft.host)) hosts.value = draft.host;
    suggest();
  }

  shell.onview = (view) => {
    if (isLocal === null) showPlaces(view.hosts.map((host) => host.target));
    const models = new Set(view.gpus.map((gpu) => gpu.name.replace(" (simulated)", "")));
    update(types, [...models].map((value) => h("option", { value })));
  };
  const draft = saved("draft");
  main.append(h("div.bar.narrow", null, h("h1", null, "Submit"), again), form);
  restore(draft);
  form.elements.commands.focus();
}
