/** Says on the chat page that the model has asked for a human. */

/** @import { Turn } from "../../transport/ui/static/notes.js" */

const PERSON_ICON =
  '<svg aria-hidden="true" viewBox="0 0 20 20"><circle cx="10" cy="6.5" r="3.25"/><path d="M4 17a6 5 0 0 1 12 0"/></svg>';

export const underMessage = { handoff: drawHandoff };

/**
 * Another plugin may write a note of this name, so data of any other shape draws nothing.
 * @param {HTMLElement} element @param {Record<string, unknown>} data @param {Turn} turn
 */
function drawHandoff(element, { reason }, { text }) {
  if (typeof reason !== "string") return element.replaceChildren();
  element.innerHTML = `<p class="handoff note">${PERSON_ICON}</p>`;
  element.firstElementChild?.append(text("handoff"));
}
