/** The work of another agent, inside the card of the call that delegated it. */

/** @import { ToolEntry } from "./hal-client.js" */
/** @import { EntryList, Host } from "./entries.js" */
import { find, setText } from "./dom.js";

/**
 * It opens when the child starts or asks, and closes when it ends. In between, the reader's choice lasts.
 * @param {HTMLDetailsElement} element @param {Host} host
 */
export function childView(element, host) {
  /** @type {EntryList | undefined} */
  let list;
  let stage = "";
  return {
    refreshNotes: () => list?.refreshNotes(),
    /** @param {ToolEntry} call */
    update(call) {
      element.hidden = !call.child;
      if (!call.child) return;
      setText(find(element, ".agent"), call.child.agent);
      list ??= host.nest(find(element, ".work"), call.child.sessionId);
      list.show(call.entries ?? []);
      const before = stage;
      stage = [call.status, ...waiting(call)].join();
      if (stage !== before) element.open = call.status === "running";
    },
  };
}

/** @param {ToolEntry} call @returns {string[]} The ids of the calls below it that wait for the user. */
function waiting({ entries = [] }) {
  return entries.flatMap((entry) =>
    entry?.role !== "tool" ? [] : entry.status.startsWith("awaiting") ? [entry.toolCallId] : waiting(entry),
  );
}
