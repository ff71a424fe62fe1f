/** Lists the user's schedules on the chat page, with buttons that pause, run and delete them. */

/** @import { Item, Page, Panel } from "../../transport/ui/static/panels.js" */

/**
 * @typedef {{id: string, name: string, message: string, sessionId?: string | null, fromConfig: boolean,
 *   paused: boolean, nextAt: string | null, error: string | null}} Schedule
 */

/** @type {Panel} */
export const panel = {
  title: ({ text }) => text("schedules"),
  async load(page) {
    const items = (await schedules(page)).map((schedule) => scheduleItem(schedule, page));
    return { items, empty: page.text("no_schedules") };
  },
  async eraseWarning(page, chats) {
    const writers = (await schedules(page)).filter(({ paused, sessionId }) => !paused && chats.includes(sessionId ?? ""));
    return writers.map(({ name }) => page.text("schedule_returns", { name })).join("\n");
  },
};

/** @param {Page} page @returns {Promise<Schedule[]>} */
async function schedules({ request }) {
  return (await (await request("schedules")).json()).schedules;
}

/** @param {Schedule} schedule @param {Page} page @returns {Item} */
function scheduleItem({ id, name, message, fromConfig, paused, nextAt, error }, { text, when, request }) {
  const path = `schedules/${encodeURIComponent(id)}`;
  const post = (/** @type {string} */ action) => () => request(`${path}/${action}`, { method: "POST" });
  const state = paused ? text("schedule_paused") : nextAt && text("schedule_next", { time: when(nextAt) });
  const erase = { label: text("delete"), run: () => request(path, { method: "DELETE" }), needsConfirming: true };
  return {
    title: name,
    detail: message,
    note: [state, error].filter(Boolean).join(" · "),
    actions: [
      paused ? { label: text("resume"), run: post("resume") } : { label: text("pause"), run: post("pause") },
      { label: text("run_now"), run: post("run"), done: text("schedule_started") },
      ...(fromConfig ? [] : [erase]),
    ],
  };
}
