/** Times and numbers as the console shows them, in the browser's locale and time zone. */

import { create } from "./elements.js";

const CLOCK = new Intl.DateTimeFormat(undefined, { timeStyle: "short" });
const DAY = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric", hour: "numeric", minute: "2-digit" });
const FULL = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });
const DATE = new Intl.DateTimeFormat(undefined, { dateStyle: "medium" });
const RELATIVE = new Intl.RelativeTimeFormat("en", { style: "narrow" });
const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });
const TWO_DIGITS = new Intl.NumberFormat("en", { maximumSignificantDigits: 2 });

/** A time, with as much of its date as differs from today's. @param {string} iso */
export function when(iso) {
  const [then, now] = [new Date(iso), new Date()];
  if (then.toDateString() === now.toDateString()) return CLOCK.format(then);
  return (then.getFullYear() === now.getFullYear() ? DAY : FULL).format(then);
}

/** A `time` element such as "5m ago" or "in 2h". @param {string} iso */
export function relative(iso) {
  const then = new Date(iso);
  return create("time", { dateTime: iso, title: FULL.format(then) }, distance(then));
}

/** @param {Date} then */
function distance(then) {
  const minutes = (then.getTime() - Date.now()) / 60_000;
  const size = Math.abs(minutes);
  if (size < 1) return "now";
  if (size < 59.5) return RELATIVE.format(Math.round(minutes), "minute");
  if (size < 36 * 60) return RELATIVE.format(Math.round(minutes / 60), "hour");
  return size < 14 * 1440 ? RELATIVE.format(Math.round(minutes / 1440), "day") : DATE.format(then);
}

/** @param {number} ms */
export function duration(ms) {
  if (ms < 999.5) return `${Math.round(ms)} ms`;
  return ms < 120_000 ? `${Number((ms / 1000).toFixed(ms < 10_000 ? 2 : 0))} s` : `${Math.round(ms / 60_000)} min`;
}

/** @param {number} number */
export function compact(number) {
  return number < 10_000 ? number.toLocaleString() : COMPACT.format(number);
}

/** A turn often costs less than a cent, so a small amount keeps two significant digits. @param {number} amount */
export function dollars(amount) {
  if (amount >= 100) return `$${compact(Math.round(amount))}`;
  return `$${amount > 0 && amount < 0.095 ? TWO_DIGITS.format(amount) : amount.toFixed(2)}`;
}

/** @param {{provider: string, model: string}} source A reply that the first release stored has neither name. */
export function modelName({ provider, model }) {
  return [...new Set([provider, model])].filter(Boolean).join(" · ");
}

/** @param {number} number @param {string} noun */
export function counted(number, noun) {
  return `${number.toLocaleString()} ${noun}${number === 1 ? "" : "s"}`;
}
