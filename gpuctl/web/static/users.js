// Each user's colour. It goes by the order of first sight, so up to ten people differ, and nobody's changes.

import { h } from "./dom.js";

const COLOURS = 10;
const seen = [];

export function colour(user) {
  if (!seen.includes(user)) seen.push(user);
  return `--own:var(--user-${seen.indexOf(user) % COLOURS})`;
}

export const legend = (users, ...more) =>
  h("div.legend", null, [...new Set(users)].sort().map((user) => h("span.key", { style: colour(user) }, user)), more);
