// The frame round the pages: which one is shown, the theme, and the pulse that tells whether gpud is there.

import { onClick } from "./actions.js";
import { get, isOutage, poll, refresh, showOutage } from "./api.js";
import { empty, h, stored, update } from "./dom.js";
import { jobPage } from "./job.js";
import { nowPage, summary } from "./now.js";
import { submitPage } from "./submit.js";
import { timelinePage } from "./timeline.js";
import { usagePage } from "./usage.js";
import { zoneNotice } from "./zone.js";

const PAGES = { "": nowPage, timeline: timelinePage, submit: submitPage, usage: usagePage, job: jobPage };
const [main, theme] = [document.querySelector("main"), document.getElementById("theme")];
let [leaving, shell] = [null, {}]; // a page puts in `shell` what it wants of each overview, and what it does with it

function lostPage() {
  main.append(h("h1", null, "No such page"), empty(h("a", { href: "#/" }, "See the GPUs and jobs")));
}

// The page's name, and a job's id.
function destination() {
  const job = /^#\/job\/((?:[\w.@+:-]+:)?[\d.]+)$/.exec(location.hash);
  if (job) return ["job", job[1]];
  const name = location.hash.replace(/^#\/?/, "");
  return [Object.hasOwn(PAGES, name) && name !== "job" ? name : "lost"];
}

function route() {
  const [name, ref] = destination();
  if (leaving) main.focus();
  leaving?.abort();
  [leaving, shell] = [new AbortController(), {}];
  main.replaceChildren();
  update(document.getElementById("zone"), zoneNotice());
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#/${name}` ? "page" : null;
  (PAGES[name] ?? lostPage)(main, leaving.signal, shell, ref);
  scrollTo(0, 0);
  refresh();
}

function applyTheme() {
  document.documentElement.style.colorScheme = theme.value;
  stored.set("theme", theme.value);
}

theme.value = stored.get("theme") ?? "";
theme.addEventListener("change", applyTheme);
addEventListener("hashchange", route);
addEventListener("click", onClick);
applyTheme();
route();

poll(new AbortController().signal, 1, null, async () => {
  const asker = shell;
  try {
    const view = await get("overview", asker.wanted?.() ?? { brief: true });
    if (document.body.classList.contains("stale")) refresh();
    showOutage(null);
    update(document.getElementById("host"), view.host);
    update(document.getElementById("user"), view.user);
    document.title = `${summary(view)} · ${view.host}`;
    asker.onview?.(view);
  } catch (error) {
    if (error instanceof Error) throw error;
    showOutage(isOutage(error) ? error : { ...error, code: "away" });
    document.title = "gpud is out of reach";
  }
});
