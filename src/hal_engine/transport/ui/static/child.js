/** The work of another agent, inside the card of the call that delegated it. */

/** @import { ToolEntry } from "./hal-client.js" */
/** @import { Host } from "./entries.js" */
/** @import { ShownFile } from "./files.js" */
import { find, findAs, setText } from "./dom.js";
import { EntryList } from "./entries.js";
import { showFiles } from "./files.js";

/**
 * It opens when the child starts or asks, and closes when it ends. In between, the reader's choice lasts.
 * While it is closed, the child's files are shown under it.
 * @param {HTMLElement} card @param {Host} host
 */
export function childView(card, host) {
  const [element, files] = [findAs(card, ".child", HTMLDetailsElement), find(card, ".from-child")];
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
      const { askAgain, rating, byline, ...shared } = host;
      list ??= new EntryList(find(element, ".work"), { ...shared, child: call.child.sessionId });
      list.show(call.entries ?? []);
      showFiles(files, host, filesBelow(call));
      const before = stage;
      stage = [call.status, ...waiting(call)].join();
      if (stage !== before) element.open = call.status === "running";
    },
  };
}

/** @param {ToolEntry} call */
function callsOf({ entries = [] }) {
  return entries.flatMap((entry) => (entry?.role === "tool" ? [entry] : []));
}

/** @param {ToolEntry} call @returns {string[]} The ids of the calls below it that wait for the user. */
function waiting(call) {
  return callsOf(call).flatMap((each) => (each.status.startsWith("awaiting") ? [each.toolCallId] : waiting(each)));
}

/** @param {ToolEntry} call @returns {ShownFile[]} */
function filesBelow(call) {
  const child = call.child?.sessionId;
  return callsOf(call).flatMap((each) => [...(each.files ?? []).map((file) => ({ ...file, child })), ...filesBelow(each)]);
}
