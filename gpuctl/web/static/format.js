// Figures in the words that gpuctl uses.

import { toWall } from "./zone.js";

const GIB = 2 ** 30;
const pad = (number) => String(number).padStart(2, "0");

export const size = (bytes) => (bytes === null ? "?" : `${(bytes / GIB).toFixed(1)}G`);
export const percent = (part) => (part === null ? "?" : `${Math.round(100 * part)}%`);
export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

export function hours(seconds) {
  const number = seconds / 3600;
  if (number < 1) return number.toFixed(2);
  return number.toFixed(number < 100 ? 1 : 0);
}

export function duration(seconds) {
  const s = Math.max(0, Math.floor(seconds));
  const parts = [[Math.floor(s / 86400), "d"], [Math.floor(s / 3600) % 24, "h"], [Math.floor(s / 60) % 60, "m"], [s % 60, "s"]];
  const first = parts.findIndex(([number]) => number);
  const [large, small] = [parts.at(first), first >= 0 && parts[first + 1]];
  return large.join("") + (small?.[0] ? pad(small[0]) + small[1] : "");
}

// These take a time in seconds, and write it in the page's zone.
const wallDate = (time) => new Date(1000 * toWall(time));
export const isoMinute = (time) => wallDate(time).toISOString().slice(0, 16);
const isoDay = (time) => isoMinute(time).slice(0, 10);
export const clock = (time) => isoMinute(time).slice(11);
export const day = (time) => dayOfDate(isoDay(time));

// For a date such as "2027-01-07".
export const dayOfDate = (date) => new Date(date).toLocaleDateString(undefined, { month: "short", day: "numeric", timeZone: "UTC" });

export function moment(time, exact = false) {
  const text = exact ? `${clock(time)}:${pad(wallDate(time).getUTCSeconds())}` : clock(time);
  return isoDay(time) === isoDay(Date.now() / 1000) ? text : `${day(time)} ${text}`;
}

// Both ends have their day, unless it is the same.
export function period(begins, ends) {
  if (isoDay(begins) === isoDay(ends)) return `${moment(begins)} until ${clock(ends)}`;
  return `${day(begins)} ${clock(begins)} until ${day(ends)} ${clock(ends)}`;
}
