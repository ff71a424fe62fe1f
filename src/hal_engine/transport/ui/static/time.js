/** Dates and times in the page's language. */

import { setText } from "./dom.js";
import { look } from "./look.js";

/** @type {Map<string, Intl.DateTimeFormat>} A format is slow to make, and a long chat needs many. */
const formats = new Map();

/** @param {Date} date @param {Intl.DateTimeFormatOptions} options */
function format(date, options) {
  const key = JSON.stringify(options);
  // The browser's own variant of the language knows whether the reader's clock has 12 hours or 24.
  const locale = navigator.languages.find((tag) => tag.startsWith(`${look.language}-`)) ?? look.language;
  const found = formats.get(key) ?? new Intl.DateTimeFormat(locale, options);
  formats.set(key, found);
  return found.format(date);
}

/** The time of day, with the date unless that is today. @param {string} iso @param {boolean} [isBrief] Only one of the two. */
export function when(iso, isBrief = false) {
  const [date, now] = [new Date(iso), new Date()];
  const time = /** @type {const} */ ({ hour: "numeric", minute: "2-digit" });
  if (date.toDateString() === now.toDateString()) return format(date, time);
  const year = date.getFullYear() === now.getFullYear() ? undefined : "numeric";
  return format(date, { year, month: "short", day: "numeric", ...(!isBrief && time) });
}

/** @param {HTMLTimeElement} element @param {string} iso @param {boolean} [isBrief] */
export function showTime(element, iso, isBrief) {
  element.dateTime = iso;
  element.title = format(new Date(iso), { dateStyle: "full", timeStyle: "short" });
  setText(element, when(iso, isBrief));
}
