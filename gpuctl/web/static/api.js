// Talks to the server, and says when that or the daemon is away.

import { h, problem, stored, update } from "./dom.js";

const PATIENCE = 20000;
export const LONG_PATIENCE = 300000; // for a search of the history, or of many logs
const ADVICE = {
  away: ["gpud is away.", "Running jobs go on, and this page carries on by itself when it is back."],
  offline: ["gpuctl web cannot be reached.", "Check it and your ssh tunnel. This page carries on when they are back."],
  token: ["This page's token is no longer valid.", "Open the address that gpuctl web printed at its last start."],
};

if (new URLSearchParams(location.search).has("token")) {
  stored.set("token", new URLSearchParams(location.search).get("token"));
  history.replaceState(null, "", `/${location.hash}`);
}

export const token = () => stored.get("token") ?? "";

export async function request(path, options = {}) {
  try {
    const response = await fetch(`/api/${path}`, { ...options, headers: { Authorization: `Bearer ${token()}` } });
    if (response.ok) return { headers: response.headers, bytes: await response.arrayBuffer() };
    const fault = { code: "internal", message: `the server answered ${response.status}`, hint: "see its terminal" };
    throw (await response.json().catch(() => ({}))).error ?? fault;
  } catch (error) {
    throw error instanceof Error ? { code: "offline", message: ADVICE.offline[0], hint: ADVICE.offline[1] } : error;
  }
}

const parsed = ({ bytes }) => JSON.parse(new TextDecoder().decode(bytes));

export function query(path, fields) {
  const given = Object.entries(fields).filter(([, value]) => value !== null && value !== undefined && value !== false);
  return `${path}?${new URLSearchParams(given)}`;
}

export const within = (patience = PATIENCE) => ({ signal: AbortSignal.timeout(patience) });
export const get = async (path, fields = {}, patience) => parsed(await request(query(path, fields), within(patience)));
export const isOutage = (error) => error.code in ADVICE;

export const send = async (path, body) => parsed(await request(path, { method: "POST", body: JSON.stringify(body) }));

// For a request that changes something.
export async function post(path, body = {}) {
  try {
    return await send(path, body);
  } catch (error) {
    if (error.code === "offline") error.hint = "It may have been done all the same. Look before you try again.";
    throw error;
  } finally {
    refresh();
  }
}

export function showOutage(error) {
  const [what, next] = ADVICE[error?.code] ?? [];
  const detail = error?.code === "away" && h("div.dim", null, `${error.message}; ${error.hint}`);
  update(document.getElementById("trouble"), what && [h("strong", null, what), " ", next, detail]);
  document.body.classList.toggle("stale", Boolean(what));
}

const wakers = new Set();
export const refresh = () => [...wakers].forEach((wake) => wake());
document.addEventListener("visibilitychange", refresh);

// Run `step` now and then, never twice at once, and not in a hidden tab. Its refusals are shown in `where`.
export async function poll(signal, seconds, where, step) {
  let failed = false;
  while (!signal.aborted) {
    let wake;
    const woken = new Promise((resolve) => wakers.add((wake = resolve)));
    try {
      if (!document.hidden) await step();
      failed = false;
    } catch (error) {
      failed = true;
      if (error instanceof Error) reportError(error);
      else if (where && !signal.aborted && !isOutage(error)) update(where, problem(error));
    }
    const timer = setTimeout(wake, 1000 * (failed ? Math.min(seconds, 2) : seconds));
    await woken;
    clearTimeout(timer);
    wakers.delete(wake);
  }
}
