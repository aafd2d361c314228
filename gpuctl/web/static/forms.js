// Fields that stand for gpuctl's options, and a dialog to put them in.

import { h, problem, update } from "./dom.js";
import { toastRefusal } from "./toast.js";

const optionFor = (name) => `--${name.replaceAll("_", "-")}`;
const SHORT_OPTIONS = { "-n": "--gpus", "-o": "--output", "--chdir": "--folder" };
const NOT_OPTIONS = ["commands", "folder", "python", "as_sweep", "maintenance"];

// The daemon's hints name options, so a field's tooltip has its option.
const about = (name, label) => ({ "data-label": label, title: !NOT_OPTIONS.includes(name) && optionFor(name) });

// `more` are attributes of the input. With `rows` it is a text area.
export function field(name, label, placeholder, more = {}) {
  const plain = { name, placeholder, spellcheck: "false", autocapitalize: "off", autocomplete: "off" };
  return h("label", about(name, label), label, h(more.rows ? "textarea" : "input", { ...plain, ...more }));
}

export const flag = (name, label) => h("label.flag", about(name, label), h("input", { name, type: "checkbox" }), label);

const inputsOf = (form) => [...form.querySelectorAll("[name]")];
const property = (input) => (input.type === "checkbox" ? "checked" : "value");

export const valuesOf = (form) => Object.fromEntries(inputsOf(form).map((input) => [input.name, input[property(input)]]));

export function fill(form, values) {
  for (const input of inputsOf(form)) if (input.name in values) input[property(input)] = values[input.name];
}

// gpuctl's checks name options, where a form has fields. What they quote stays as it is, and so do the daemon's
// sentences, which may hold anyone's words.
export function inWordsOf(form, error) {
  if (error.from === "daemon") return error;
  const labels = new Map(inputsOf(form).map((input) => [optionFor(input.name), input.closest("label").dataset.label]));
  const relabelled = (text) =>
    text.replace(/`[^`]*`|(?<!\w)'[^']*'|(?<!\S)--?[a-z][a-z-]*/g, (word) => {
      const label = labels.get(SHORT_OPTIONS[word] ?? word);
      return label ? `“${label}”` : word;
    });
  return { message: relabelled(error.message), hint: relabelled(error.hint) };
}

// The form may be longer than the screen.
export function showRefusal(where, error) {
  update(where, problem(error));
  where.scrollIntoView({ block: "center" });
}

// What may be a mistake, shown before anything is queued. Each doubt has a message and a hint, as a refusal does.
export function doubtBox(doubts, ...more) {
  return h("div.doubts", null, doubts.map(({ message, hint }) => h("div", null, h("strong", null, message), h("div", null, hint))), more);
}

// `act` gets the fields' values. The dialog closes when that has succeeded, and shows its refusal otherwise.
// With `isRisky`, Enter at first means no. Returns the form.
export function ask({ title, content, yes, no = "Close", isRisky = false, act }) {
  const outcome = h("div", { role: "alert" });
  const refuse = h("button", { type: "button", onclick: () => dialog.close() }, no);
  const agree = h(isRisky ? "button.danger" : "button.primary", null, yes);
  const form = h("form", null, h("h2", null, title), content, outcome, h("div.bar", null, refuse, agree));
  const dialog = h("dialog", { "aria-label": title, onclose: () => dialog.remove() }, form);
  form.addEventListener("keydown", (event) => event.key === "Enter" && event.repeat && event.preventDefault());
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (form.ariaBusy) return;
    form.ariaBusy = "true";
    try {
      await act(valuesOf(form));
      dialog.close();
    } catch (error) {
      if (error instanceof Error) throw error;
      if (dialog.open) showRefusal(outcome, inWordsOf(form, error));
      else toastRefusal(error);
    } finally {
      form.ariaBusy = null;
    }
  });
  document.querySelector("dialog")?.close();
  document.body.append(dialog);
  dialog.showModal();
  (isRisky ? refuse : agree).focus();
  return form;
}

addEventListener("hashchange", () => document.querySelector("dialog")?.close());
