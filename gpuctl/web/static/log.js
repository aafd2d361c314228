// A window on a job's log. It follows the end, until the reader scrolls or pages away from there.

import { isOutage, poll, query, request, token, within } from "./api.js";
import { h, heading, update } from "./dom.js";
import { Screen } from "./screen.js";

const MAX_LINES = 2500;
const [KIB, MIB] = [2 ** 10, 2 ** 20];

function bytes(number) {
  if (number < KIB) return `${number} bytes`;
  return number < MIB ? `${(number / KIB).toFixed(1)}K` : `${(number / MIB).toFixed(1)}M`;
}

function whyNoLog(job, wasThere) {
  if (wasThere || (job.ended && job.started)) return `There is no log at ${job.log}. It may have been moved or deleted.`;
  return job.ended ? "It never started, so it has no log." : "There is no log yet.";
}

// `job` gives the job as it stands now.
export function logView(ref, signal, job) {
  const box = h("div.log", { tabindex: 0, role: "log", "aria-live": "off", "aria-label": "Log" });
  const [screen, status] = [new Screen(box), h("p.dim")];
  // `marks` are the places at which the top may be cut off: a byte of the file, and its line on the screen.
  let [marks, following, atEnd, turn] = [[], true, true, 0];
  let last = null; // where the window ends, and the server's mark of what came before that
  // Following waits for the page that a button asked for. It would overtake that, and add to the page before.
  let turning;

  const isAtBottom = () => box.scrollHeight - box.scrollTop - box.clientHeight < 8;

  async function ask(fields) {
    try {
      const reply = await request(query(`jobs/${ref}/log`, fields), within());
      save.disabled = false;
      return reply;
    } catch (error) {
      if (isOutage(error)) return null;
      save.disabled = true;
      update(status, error.code === "no-log" ? whyNoLog(job(), last) : `${error.message}; ${error.hint}`);
      return null;
    }
  }

  // With `adds`, what comes is added to the window, unless the log has been written anew.
  async function load(fields, { adds = false, scroll = () => box.scrollHeight } = {}) {
    const mine = ++turn;
    const reply = await ask(fields);
    if (!reply || mine !== turn || (fields.following && !following)) return;
    const [begin, end, size, goesOn] = ["Begin", "End", "Size", "Goes-On"].map((name) => Number(reply.headers.get(`Log-${name}`)));
    if (!(adds && goesOn)) {
      screen.clear();
      marks = [];
    }
    if (marks.at(-1)?.line !== screen.row) marks.push({ begin, line: screen.row });
    screen.write(reply.bytes);
    last = { after: end, mark: reply.headers.get("Log-Mark") };
    while (screen.lines.length > MAX_LINES && marks.length > 1) {
      const dropped = marks[1].line;
      screen.dropFirst(dropped);
      marks = marks.slice(1).map((mark) => ({ ...mark, line: mark.line - dropped }));
    }
    atEnd = end >= size;
    box.scrollTop = scroll();
    buttons.Start.disabled = buttons.Earlier.disabled = marks[0].begin === 0;
    buttons.Later.disabled = atEnd && isAtBottom();
    const part = marks[0].begin || !atEnd ? `${bytes(marks[0].begin)} to ${bytes(end)} of ` : "";
    update(status, size ? part + bytes(size) : `The log is empty${job().ended ? "" : " so far"}.`);
  }

  function later() {
    if (!atEnd) return load(last, { scroll: () => 0 });
    return load(last, { adds: true, scroll: () => box.scrollTop + box.clientHeight });
  }

  function follow(on) {
    following = on;
    buttons.Follow.ariaPressed = String(on);
  }

  const turns = {
    Start: () => load({ after: 0 }, { scroll: () => 0 }),
    Earlier: () => load({ before: marks[0].begin }),
    Later: later,
    Follow: () => following && load({}),
  };
  const buttons = Object.fromEntries(Object.entries(turns).map(([text, go]) => {
    const onclick = () => {
      follow(text === "Follow" && !following);
      turning = go();
    };
    return [text, h("button", { onclick, disabled: text !== "Follow" }, text)];
  }));
  box.addEventListener("scroll", () => {
    const atBottom = isAtBottom();
    if (!atBottom || atEnd) follow(atBottom);
    buttons.Later.disabled = atEnd && atBottom;
  });
  const secret = h("input", { type: "hidden", name: "token" });
  const save = h("button", { disabled: true }, "Download");
  const download = h("form", { method: "post", action: `/api/jobs/${ref}/download` }, secret, save);
  // A refusal would replace the page, so see first that the log is still there.
  download.addEventListener("submit", async (event) => {
    event.preventDefault();
    secret.value = token();
    if (await ask({ before: 0 })) download.submit();
  });

  follow(true);
  poll(signal, 0.5, null, async () => {
    await turning;
    if (following) await load({ ...last, following: true }, { adds: true });
  });
  return [heading("Log", h("div.bar", null, Object.values(buttons), download)), box, status];
}
