/** The plan that the model keeps during a turn. */

import { clone, find, setText } from "./dom.js";

/** @type {Record<string, string>} */
const STATUSES = { pending: "To do", in_progress: "In progress", done: "Done", skipped: "Skipped" };

/** @param {HTMLElement} element @param {Record<string, unknown>} [note] Any plugin may have written it. */
export function showPlan(element, note) {
  /** @type {{title?: string, status?: string}[]} */
  const phases = Array.isArray(note?.phases) ? note.phases.map(Object) : [];
  const ended = phases.filter(({ status }) => status === "done" || status === "skipped");
  element.hidden = !phases.length;
  setText(find(element, ".goal"), String(note?.goal ?? ""));
  setText(find(element, ".count"), `${ended.length} of ${phases.length}`);
  find(element, "ol").replaceChildren(
    ...phases.map(({ title = "", status = "pending" }) => {
      const item = clone("phase", { bdi: title, ".note": STATUSES[status] ?? status });
      item.dataset.phase = status;
      return item;
    }),
  );
}
