// The list of bookings, and the dialogs that make, change and cancel one.

import { post } from "./api.js";
import { empty, h } from "./dom.js";
import { isoMinute, moment, period } from "./format.js";
import { ask, field, fill, flag } from "./forms.js";
import { badge, headRow } from "./jobs.js";
import { toast } from "./toast.js";
import { zoneNotice } from "./zone.js";

const GPU_FIELDS = ["gpus", "gpu_ids", "type"];
const BEGINS_NOW = "Leave From empty to begin now. ";
const forInput = (time) => (time ? isoMinute(time) : "");

function times({ begins, ends }) {
  return ends ? `from ${period(begins, ends)}` : `from ${moment(begins)} until an admin ends it`;
}

const timeField = (name, label, more) => field(name, label, null, { type: "datetime-local", max: "9999-01-01T00:00", ...more });
const idsField = () => field("gpu_ids", "These GPUs", "such as 0,2");
const countField = () => field("gpus", "Or how many", "1");
const typeField = () => field("type", "GPU type", "any");
const reasonField = () => field("reason", "Reason", "optional; everyone can read it");

function announce(booking) {
  const what = booking.user ? `books GPU ${booking.gpus} for ${booking.user}` : `takes GPU ${booking.gpus} out of service`;
  toast(`${booking.ref} ${what} ${times(booking)}`, booking.at_risk ? [`It is at risk: ${booking.risk}`] : []);
}

// `hosts` are the timeline's. `chosen` is what was selected on it, if anything.
export function askToBook(hosts, chosen = {}) {
  const hostField = h("label", null, "Host", h("select", { name: "host" }, hosts.map(({ target }) => h("option", null, target))));
  const isAdmin = hosts.some((host) => host.is_admin);
  const content = [
    h("div.fields.pairs", null, timeField("from", "From"), timeField("until", "Until", { required: true })),
    h("p.dim", null, BEGINS_NOW, zoneNotice()),
    h("div.fields", null, hosts.length > 1 && hostField, idsField(), countField(), typeField(), isAdmin && field("user", "For", "yourself")),
    reasonField(),
    isAdmin && flag("maintenance", "Maintenance: nobody may use them"),
  ];

  async function act({ host = hosts[0].target ?? "", ...fields }) {
    announce(await post("bookings", { host, fields }));
  }

  const form = ask({ title: "Book GPUs", content, yes: "Book", act });
  fill(form, { host: chosen.host ?? hosts[0].target, gpu_ids: chosen.gpus?.join(",") ?? "", from: forInput(chosen.begins), until: forInput(chosen.ends) });
  if (!chosen.ends) form.elements.from.focus();
}

function fieldsOf({ begins, ends, demand, reason }) {
  const gpus = demand.gpu_ids ? "" : String(demand.gpus);
  return { from: forInput(begins), until: forInput(ends), gpu_ids: demand.gpu_ids?.join(",") ?? "", gpus, type: demand.type ?? "", reason };
}

// The server refuses a change if these are no longer so.
const termsOf = ({ begins, ends, demand }) => ({ begins, ends, demand });

// A field has no seconds, so only what was edited is sent. The fields for the GPUs go together.
function edits(before, fields) {
  const names = Object.keys(fields).filter((name) => fields[name] !== before[name]);
  if (names.some((name) => GPU_FIELDS.includes(name))) names.push(...GPU_FIELDS);
  return Object.fromEntries(Object.entries(fields).filter(([name]) => names.includes(name)));
}

function askToChange(booking) {
  const before = fieldsOf(booking);
  const content = [
    h("div.fields.pairs", null,
      timeField("from", "From", { disabled: booking.state !== "upcoming" }),
      timeField("until", "Until", { required: booking.ends !== null })),
    h("p.dim", null, booking.state === "upcoming" ? BEGINS_NOW : "It has begun, so its start stays. ", zoneNotice()),
    h("div.fields", null, idsField(), booking.user && [countField(), typeField()]),
    reasonField(),
  ];

  async function act(typed) {
    const fields = edits(before, typed);
    if (!Object.keys(fields).length) return;
    announce(await post(`bookings/${booking.id.slice(1)}`, { host: booking.target ?? "", fields, seen: termsOf(booking) }));
  }

  const form = ask({ title: `Change ${booking.ref}`, content, yes: "Save", act });
  fill(form, before);
  form.elements.until.focus();
}

function askToCancel(booking) {
  async function act() {
    await post(`bookings/${booking.id.slice(1)}/cancel`, { host: booking.target ?? "" });
    toast(`${booking.ref} is cancelled`);
  }
  ask({ title: `Cancel ${booking.ref}?`, content: h("p", null, "Jobs that are on its GPUs go on."), yes: "Give it back", no: "Keep it", isRisky: true, act });
}

function row(booking) {
  // A button that lasts through a refresh keeps its first listener, so this one is replaced when the booking changes.
  const key = JSON.stringify([booking.state, booking.reason, termsOf(booking)]);
  const change = h("button", { "data-key": key, "aria-label": `Change ${booking.ref}`, onclick: () => askToChange(booking) }, "Change");
  const cancel = h("button", { "aria-label": `Cancel ${booking.ref}`, onclick: () => askToCancel(booking) }, "Cancel");
  const details = [booking.demand.type && `type ${booking.demand.type}`, booking.reason, booking.at_risk && booking.risk];
  return h("tr", { "data-key": booking.ref },
    h("td", null, booking.ref),
    h("td", null, booking.user ?? "maintenance"),
    h("td", null, badge(booking.state), " ", booking.at_risk && badge("risky", "at risk")),
    h("td", { "data-label": "GPU" }, booking.gpus.join(",")),
    h("td.what", null, times(booking), h("div.dim.details", null, details.filter(Boolean).join(" · "))),
    h("td.actions", null, booking.may_change && [change, cancel]));
}

export function bookingTable(bookings) {
  if (!bookings.length) return empty("Nothing is booked.");
  return h("table.jobs", { "aria-label": "Bookings" },
    headRow(["Id", "For", "State", "GPUs", "When"]),
    h("tbody", null, bookings.toSorted((a, b) => a.begins - b.begins).map(row)));
}
