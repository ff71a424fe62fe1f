/** Draws the model's plan under the user's message on the chat page. */

const STATUSES = new Map([
  ["pending", "To do"],
  ["in_progress", "In progress"],
  ["done", "Done"],
  ["skipped", "Skipped"],
]);
const CHECK_ICON = '<svg aria-hidden="true" viewBox="0 0 20 20"><path d="M4 10.5l4 4 8-9"/></svg>';

export const underMessage = { plan: drawPlan };

/**
 * Another plugin may write a note of this name, so data of any other shape draws nothing.
 * @param {HTMLElement} element @param {Record<string, unknown>} data
 */
function drawPlan(element, { goal, phases: listed }) {
  const phases = Array.isArray(listed) ? listed.filter(isPhase) : [];
  if (typeof goal !== "string" || !phases.length) return element.replaceChildren();

  // The frame outlasts each update, so a plan that the reader has folded stays folded and keeps the focus.
  if (!element.firstChild) {
    element.innerHTML = '<details class="plan" open aria-label="Plan"><summary></summary><ol></ol></details>';
  }
  const ended = phases.filter(({ status }) => status === "done" || status === "skipped");
  const count = create("span", "count note", `${ended.length} of ${phases.length}`);
  element.querySelector("summary")?.replaceChildren(create("bdi", "goal", goal), " ", count);
  element.querySelector("ol")?.replaceChildren(...phases.map(phaseItem));
}

/** @typedef {{title: string, status: string}} Phase */

/** @param {any} value @returns {value is Phase} */
function isPhase(value) {
  return typeof value?.title === "string" && typeof value.status === "string";
}

/** @param {Phase} phase */
function phaseItem({ title, status }) {
  const item = document.createElement("li");
  item.dataset.phase = status;
  item.innerHTML = CHECK_ICON;
  item.append(create("bdi", "title", title), " ", create("span", "note", STATUSES.get(status) ?? status));
  return item;
}

/** @param {string} tag @param {string} className @param {string} textContent */
function create(tag, className, textContent) {
  return Object.assign(document.createElement(tag), { className, textContent });
}
