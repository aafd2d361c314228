// The list of bookings, and the dialogs that make and cancel one.

import { post } from "./api.js";
import { empty, h } from "./dom.js";
import { isoMinute, moment, period } from "./format.js";
import { ask, field, fill, flag } from "./forms.js";
import { badge, headRow } from "./jobs.js";
import { toast } from "./toast.js";
import { zoneNotice } from "./zone.js";

const forInput = (time) => (time ? isoMinute(time) : "");

function times({ begins, ends }) {
  return ends ? `from ${period(begins, ends)}` : `from ${moment(begins)} until an admin ends it`;
}

// `hosts` are the timeline's. `chosen` is what was selected on it, if anything.
export function askToBook(hosts, chosen = {}) {
  const hostField = h("label", null, "Host", h("select", { name: "host" }, hosts.map(({ target }) => h("option", null, target))));
  const isAdmin = hosts.some((host) => host.is_admin);
  const content = [
    h("div.fields.pairs", null,
      field("from", "From", null, { type: "datetime-local", max: "9999-01-01T00:00" }),
      field("until", "Until", null, { type: "datetime-local", max: "9999-01-01T00:00", required: true })),
    h("p.dim", null, "With no start, it begins now. ", zoneNotice()),
    h("div.fields", null,
      hosts.length > 1 && hostField,
      field("gpu_ids", "These GPUs", "such as 0,2"), field("gpus", "Or how many", "1"),
      isAdmin && field("user", "For", "yourself")),
    field("reason", "Reason", "optional; everyone can read it"),
    isAdmin && flag("maintenance", "Maintenance: nobody may use them"),
  ];

  async function act({ host = hosts[0].target ?? "", ...fields }) {
    const booking = await post("bookings", { host, fields });
    const what = booking.user ? `books GPU ${booking.gpus} for ${booking.user}` : `takes GPU ${booking.gpus} out of service`;
    toast(`${booking.ref} ${what} ${times(booking)}`, booking.at_risk ? [`It is at risk: ${booking.risk}`] : []);
  }

  const form = ask({ title: "Book GPUs", content, yes: "Book", act });
  fill(form, { host: chosen.host ?? hosts[0].target, gpu_ids: chosen.gpus?.join(",") ?? "", from: forInput(chosen.begins), until: forInput(chosen.ends) });
  if (!chosen.ends) form.elements.from.focus();
}

function askToCancel(booking) {
  async function act() {
    await post(`bookings/${booking.id.slice(1)}/cancel`, { host: booking.target ?? "" });
    toast(`${booking.ref} is cancelled`);
  }
  ask({ title: `Cancel ${booking.ref}?`, content: h("p", null, "Jobs that are on its GPUs go on."), yes: "Give it back", no: "Keep it", isRisky: true, act });
}

function row(booking) {
  const cancel = h("button", { "aria-label": `Cancel ${booking.ref}`, onclick: () => askToCancel(booking) }, "Cancel");
  return h("tr", { "data-key": booking.ref },
    h("td", null, booking.ref),
    h("td", null, booking.user ?? "maintenance"),
    h("td", null, badge(booking.state), " ", booking.at_risk && badge("risky", "at risk")),
    h("td", { "data-label": "GPU" }, booking.gpus.join(",")),
    h("td.what", null, times(booking), h("div.dim.details", null, [booking.reason, booking.at_risk && booking.risk].filter(Boolean).join(" · "))),
    h("td.actions", null, booking.may_cancel && cancel));
}

export function bookingTable(bookings) {
  if (!bookings.length) return empty("Nothing is booked.");
  return h("table.jobs", { "aria-label": "Bookings" },
    headRow(["Id", "For", "State", "GPUs", "When"]),
    h("tbody", null, bookings.toSorted((a, b) => a.begins - b.begins).map(row)));
}
