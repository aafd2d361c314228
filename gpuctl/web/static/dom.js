// Builds and updates elements. Text only ever becomes text nodes, so nobody's words can become markup.

const SVG = new Set(["svg", "path", "line"]);

// h("td.number.dim", {title: "..."}, child, ...). A child or an attribute that is null or false is left out.
export function h(spec, attributes, ...children) {
  const [tag, ...classes] = spec.split(".");
  const node = SVG.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  node.classList.add(...classes.filter(Boolean));
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (value === null || value === undefined || value === false) continue;
    if (name === "style") node.style.cssText = value; // the content policy forbids the attribute
    else if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else node.setAttribute(name, value === true ? "" : value);
  }
  node.append(...present(children));
  return node;
}

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);
const keyOf = (node) => node.dataset?.key;

// Change only what differs, so that focus, selected text and tooltips last through a refresh.
export function update(parent, ...children) {
  const focused = document.activeElement;
  patchChildren(parent, h("div", null, children));
  if (focused !== document.activeElement && focused.isConnected) focused.focus({ preventScroll: true });
}

function patchChildren(old, fresh) {
  const keyed = new Map([...old.children].filter(keyOf).map((node) => [keyOf(node), node]));
  const wanted = [...fresh.childNodes];
  const staying = new Set(wanted.map(keyOf));
  for (const [key, node] of keyed) if (!staying.has(key)) node.remove();
  wanted.forEach((node, at) => {
    const here = old.childNodes[at] ?? null;
    const match = keyOf(node) ? keyed.get(keyOf(node)) : here?.nodeName === node.nodeName && !keyOf(here) && here;
    if (match) patch(match, node);
    if (!match || match !== here) old.insertBefore(match || node, here);
  });
  while (old.childNodes.length > wanted.length) old.lastChild.remove();
}

function patch(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) === value) continue;
    if (name === "style") old.style.cssText = value;
    else old.setAttribute(name, value);
  }
  patchChildren(old, fresh);
}

// A browser may forbid storage. What is set then lasts as long as the page.
const remembered = new Map();
export const stored = {
  get(name) {
    try {
      return remembered.get(name) ?? localStorage.getItem(name);
    } catch {
      return null;
    }
  },
  set(name, value) {
    try {
      localStorage.setItem(name, value);
    } catch {
      remembered.set(name, value);
    }
  },
};

// A list to choose from, whose choice is remembered.
export function chooser(label, name, choices, first, onchange) {
  const options = Object.entries(choices).map(([text, value]) => h("option", { value }, text));
  const select = h("select", { "aria-label": label }, options);
  select.value = stored.get(name) ?? first;
  select.value ||= first;
  select.addEventListener("change", () => {
    stored.set(name, select.value);
    onchange();
  });
  return select;
}

export const heading = (title, ...controls) => h("div.bar", null, h("h2", null, title), controls);
export const empty = (...words) => h("p.empty", null, words);
export const problem = (error) => h("div.problem", null, h("strong", null, error.message), h("div", null, error.hint));
