// Figures in the words that gpuctl uses.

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

export const day = (date) => date.toLocaleDateString(undefined, { month: "short", day: "numeric" });
export const isoDay = (date) => `${date.getFullYear()}-${pad(date.getMonth() + 1)}-${pad(date.getDate())}`;

export const clock = (date) => `${pad(date.getHours())}:${pad(date.getMinutes())}`;

export function moment(seconds, exact = false) {
  const date = new Date(1000 * seconds);
  const time = exact ? `${clock(date)}:${pad(date.getSeconds())}` : clock(date);
  return isoDay(date) === isoDay(new Date()) ? time : `${day(date)} ${time}`;
}
