/** Draws the model's plan under the user's message on the chat page. */

/** @import { TextKey } from "../../../transport/ui/static/look.js" */
/** @import { Turn } from "../../../transport/ui/static/notes.js" */

/** @type {Map<string, TextKey>} */
const STATUSES = new Map([
  ["pending", "plan_pending"],
  ["in_progress", "plan_in_progress"],
  ["done", "done"],
  ["skipped", "plan_skipped"],
]);
const CHECK_ICON = '<svg aria-hidden="true" viewBox="0 0 20 20"><path d="M4 10.5l4 4 8-9"/></svg>';

export const underMessage = { plan: drawPlan };

/**
 * Another plugin may write a note of this name, so data of any other shape draws nothing.
 * @param {HTMLElement} element @param {Record<string, unknown>} data @param {Turn} turn
 */
function drawPlan(element, { goal, phases: listed }, { text }) {
  const phases = Array.isArray(listed) ? listed.filter(isPhase) : [];
  if (typeof goal !== "string" || !phases.length) return element.replaceChildren();

  // The frame outlasts each update, so a plan that the reader has folded stays folded and keeps the focus.
  if (!element.firstChild) {
    element.innerHTML = '<details class="plan" open><summary></summary><ol></ol></details>';
    element.querySelector("details")?.setAttribute("aria-label", text("plan"));
  }
  const ended = phases.filter(({ status }) => status === "done" || status === "skipped");
  const count = create("span", "count note", text("count_of", { count: ended.length, total: phases.length }));
  element.querySelector("summary")?.replaceChildren(create("bdi", "goal", goal), " ", count);
  element.querySelector("ol")?.replaceChildren(...phases.map((phase) => phaseItem(phase, text)));
}

/** @typedef {{title: string, status: string}} Phase */

/** @param {any} value @returns {value is Phase} */
function isPhase(value) {
  return typeof value?.title === "string" && typeof value.status === "string";
}

/** @param {Phase} phase @param {Turn["text"]} text */
function phaseItem({ title, status }, text) {
  const key = STATUSES.get(status);
  const item = document.createElement("li");
  item.dataset.phase = status;
  item.innerHTML = CHECK_ICON;
  item.append(create("bdi", "title", title), " ", create("span", "status note", key ? text(key) : status));
  // The styles show this in place of the status once the turn is over.
  if (status === "in_progress") item.append(create("span", "stopped note", text("plan_stopped")));
  return item;
}

/** @param {string} tag @param {string} className @param {string} textContent */
function create(tag, className, textContent) {
  return Object.assign(document.createElement(tag), { className, textContent });
}
