/** Lists what is remembered about the user on the chat page, with buttons that erase it. */

/** @import { Panel } from "../../transport/ui/static/panels.js" */

/** @type {Panel} */
export const panel = {
  title: ({ text }) => text("memory"),
  async load({ text, when, request }) {
    /** @type {{facts: {id: string, text: string, createdAt: string}[]}} */
    const { facts } = await (await request("memory")).json();
    const erase = (/** @type {string} */ path) => () => request(path, { method: "DELETE" });
    return {
      items: facts.map((fact) => ({
        title: fact.text,
        note: when(fact.createdAt),
        actions: [{ label: text("forget"), run: erase(`memory/${encodeURIComponent(fact.id)}`) }],
      })),
      empty: text("no_facts"),
      actions: [{ label: text("forget_all"), run: erase("memory"), needsConfirming: true }],
    };
  },
};
