// A terminal's colours, as [red, green, blue]. Text is kept legible on whatever background a log asks for.

export const LOG = [13, 16, 21]; // as --log in style.css
const SIXTEEN = [
  "5c6370", "f47067", "6bd17f", "e5c463", "6cb0ff", "d596f5", "56d0dd", "d5dae2",
  "8b94a3", "ff9a92", "94eaa4", "f8df8e", "9ccaff", "e8bcff", "8ce8f2", "ffffff",
];
const LEAST_CONTRAST = 4.5;

export function indexed(number) {
  if (number < 16) return SIXTEEN[number].match(/../g).map((digits) => parseInt(digits, 16));
  if (number >= 232) return Array(3).fill(8 + 10 * (number - 232));
  return [36, 6, 1].map((unit) => Math.floor((number - 16) / unit) % 6).map((level) => level && 55 + 40 * level);
}

export const TEXT = indexed(7);

// These two are as WCAG defines them.
function luminance(colour) {
  const [red, green, blue] = colour.map((level) => (level <= 10 ? level / 3294.6 : ((level / 255 + 0.055) / 1.055) ** 2.4));
  return 0.2126 * red + 0.7152 * green + 0.0722 * blue;
}

function contrast(one, other) {
  const [low, high] = [luminance(one), luminance(other)].sort((a, b) => a - b);
  return (high + 0.05) / (low + 0.05);
}

// `fore`, moved towards black or white until it can be read on `back`.
export function legible(fore, back) {
  const goal = contrast([0, 0, 0], back) > contrast([255, 255, 255], back) ? 0 : 255;
  for (let tenths = 0; tenths < 10; tenths++) {
    const mixed = fore.map((level) => Math.round(level + ((goal - level) * tenths) / 10));
    if (contrast(mixed, back) >= LEAST_CONTRAST) return mixed;
  }
  return [goal, goal, goal];
}
