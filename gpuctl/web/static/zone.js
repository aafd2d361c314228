// The page's one time zone, which is that of gpuctl web. All times are in seconds.

import { PERIODS } from "./zone_periods.js"; // zone.py writes this

const HALF_A_YEAR = 183 * 86400;

const periodAt = (time) => PERIODS.findLast((period) => period.begins <= time) ?? PERIODS[0];
export const offsetAt = (time) => periodAt(time).offset;

// A wall time is what the zone's clocks show, counted as if it were UTC.
export const toWall = (time) => time + offsetAt(time);
export const fromWall = (wall) => wall - offsetAt(wall - offsetAt(wall));

function zoneName(time) {
  const { name, offset } = periodAt(time);
  const hoursAndMinutes = new Date(1000 * Math.abs(offset)).toISOString().slice(11, 16);
  const fromUtc = `UTC${offset < 0 ? "-" : "+"}${hoursAndMinutes}`;
  if (name === "UTC") return name;
  return /^[A-Z]/i.test(name) ? `${name} (${fromUtc})` : fromUtc; // some zones are named "+0545"
}

// Null if the browser's clocks agree, in summer and in winter.
export function zoneNotice() {
  const now = Date.now() / 1000;
  const differs = (time) => offsetAt(time) !== -60 * new Date(1000 * time).getTimezoneOffset();
  if (![now, now + HALF_A_YEAR].some(differs)) return null;
  return `Times are in the server's zone, ${zoneName(now)}, not your browser's.`;
}
