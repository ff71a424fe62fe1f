/** Where the console is, as kept in the address's fragment: a view, its filters, and any open chat. */

import { fragment } from "../address.js";

export const VIEWS = {
  inbox: { title: "Inbox", icon: "inbox" },
  approvals: { title: "Approvals", icon: "check" },
  needs_human: { title: "Needs a human", icon: "person" },
  with_staff: { title: "With staff", icon: "chat" },
  failed: { title: "Failed", icon: "alert" },
  rated_down: { title: "Rated down", icon: "thumb-down" },
  search: { title: "All chats", icon: "search" },
  overview: { title: "Overview", icon: "chart" },
  documents: { title: "Documents", icon: "file" },
};

/** The parts of the inbox, the most urgent first. */
export const QUEUES = /** @type {const} */ (["approvals", "needs_human", "with_staff", "failed", "rated_down"]);
export const FILTERS = /** @type {const} */ (["q", "user", "agent", "from", "to"]);

/**
 * @typedef {keyof typeof VIEWS} View
 * @typedef {{view: View} & {[field in (typeof FILTERS)[number] | "chat" | "days"]?: string}} Place
 */

/** @returns {Place} */
export function currentPlace() {
  const fields = Object.fromEntries(fragment());
  return { ...fields, view: Object.hasOwn(VIEWS, fields.view) ? /** @type {View} */ (fields.view) : "inbox" };
}

/** @param {Place} place */
export function linkTo({ view, ...fields }) {
  return `#${new URLSearchParams([["view", view], ...Object.entries(fields).filter(([, value]) => value)])}`;
}

/** A link that opens a chat beside the list that is showing, or with "" closes it. @param {string} chat */
export function linkToChat(chat) {
  return linkTo({ ...currentPlace(), chat });
}
