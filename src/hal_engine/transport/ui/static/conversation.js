/** The open chat: its entries, what is on its way, and how the last turn ended. */

/** @import { Entry, ErrorFrame, Frame, HalClient, StreamEnd, TextEntry } from "./hal-client.js" */
/** @import { Host } from "./entries.js" */
import { showAgents } from "./agents.js";
import { announce, clone, find, setText } from "./dom.js";
import { EntryList } from "./entries.js";
import { Markdown } from "./markdown.js";
import { PluginViews } from "./notes.js";
import { dismiss, explain, report } from "./notice.js";
import { Ratings } from "./ratings.js";

/**
 * @typedef {{send: (content: string) => void, retry: () => void,
 *   askAgain: (index: number, content?: string) => void}} Actions
 */

const MAX_EXAMPLES = 6;
const MAX_ANNOUNCED_CHARS = 2_000;

export class Conversation {
  /** @type {string[]} Offered after the tools' own. */
  moreExamples = [];
  ratings;
  #client;
  #actions;
  #entries;
  #pluginViews = new PluginViews();
  /** @type {Omit<StreamEnd, "type"> | undefined} */
  #ending;
  /** @type {ErrorFrame | undefined} The latest. A failed turn's comes just before its ending. */
  #error;

  /** @param {HalClient} client @param {Actions} actions */
  constructor(client, actions) {
    const markdown = new Markdown(client);
    this.#client = client;
    this.#actions = actions;
    this.ratings = new Ratings(client);
    /** @type {Host} */
    const host = {
      pluginViews: this.#pluginViews,
      render: (prose) => markdown.render(prose),
      file: (id) => client.file(id),
      owner: client,
      nest: (element, sessionId) =>
        new EntryList(element, { ...host, isChild: true, file: (id) => client.file(id, sessionId) }),
      report,
    };
    this.#entries = new EntryList(find(document, "#entries"), {
      ...host,
      askAgain: actions.askAgain,
      rating: (index) => this.ratings.control(index),
    });
    find(document, "#ending button").onclick = () => {
      if (this.#ending?.status === "failed") actions.retry();
      else actions.askAgain(client.entries.length - 1);
    };
  }

  /** @param {string[]} files The plugins' modules and style sheets, as the server lists them. */
  loadViews(files) {
    this.#pluginViews.load(files, () => this.#entries.refreshNotes());
  }

  /** @param {Frame} frame */
  receive(frame) {
    if (frame.type === "connected") this.#ending = frame.lastTurn;
    if (frame.type === "error") this.#error = frame;
    if (frame.type === "entry_upsert" && isPost(frame.entry)) {
      announce(`${frame.entry.author}: ${frame.entry.content.slice(0, MAX_ANNOUNCED_CHARS)}`);
    }
    if (frame.type === "chat_held" && !frame.heldBy) announce("The assistant answers again.");
    if (frame.type !== "stream_end" || !frame.turnId) return;
    this.#ending = { ...frame, error: frame.status === "failed" ? this.#error : undefined };
    const last = this.#client.entries.at(-1);
    if (frame.status === "done" && last?.role === "assistant" && !last.author && !this.#client.heldBy) {
      announce(last.content.slice(0, MAX_ANNOUNCED_CHARS));
    }
  }

  showEntries() {
    const { entries, busy, heldBy } = this.#client;
    this.#entries.show(entries);
    const isEvident = find(document, "#entries").querySelector(
      ':scope > :is([aria-busy="true"], [data-status="running"], [data-status^="awaiting"]:not([data-status="awaiting_staff"]))',
    );
    find(document, "#working").hidden = !busy || heldBy !== null || isEvident !== null;
  }

  show() {
    const { entries, pending, status, heldBy } = this.#client;
    find(document, "#held").hidden = !heldBy;
    setText(find(document, "#held bdi"), heldBy ?? "");
    this.showEntries();
    this.#showEnding();
    showAgents(this.#client);
    find(document, "#outbox").replaceChildren(
      ...pending.map(({ content, queued }) =>
        clone("unsent", {
          ".bubble": content,
          ".note": queued ? "Queued" : status === "open" ? "Sending…" : "Will be sent once connected",
        }),
      ),
    );
    const isEmpty = !entries.length && !pending.length && (status === "open" || !this.#client.sessionId);
    find(document, "#welcome").hidden = !isEmpty;
    if (isEmpty) this.#showExamples();
  }

  #showEnding() {
    const { busy, entries, heldBy } = this.#client;
    // A takeover stops the model, and once a person answers there is nothing to try again.
    const isWithPerson = heldBy !== null || isPost(entries.at(-1));
    const ending = busy || !entries.length || isWithPerson ? undefined : this.#ending;
    const element = find(document, "#ending");
    const text = ending?.error ? explain(ending.error) : ending?.status === "stopped" ? "Stopped." : "";
    // A failed turn's error came as a notice first.
    if (text && element.hidden && text === find(document, "#notice span").textContent) dismiss();
    element.hidden = !text;
    element.classList.toggle("problem", Boolean(ending?.error));
    setText(find(element, "span"), text);
  }

  #showExamples() {
    const element = find(document, "#examples");
    const prompts = [...this.#client.examplePrompts, ...this.moreExamples].slice(0, MAX_EXAMPLES);
    if (element.textContent === prompts.join("")) return;
    element.replaceChildren(
      ...prompts.map((prompt) =>
        Object.assign(clone("example", { button: prompt }), { onclick: () => this.#actions.send(prompt) }),
      ),
    );
  }
}

/** @param {Entry | null | undefined} entry @returns {entry is TextEntry & {author: string}} */
function isPost(entry) {
  return entry?.role === "assistant" && Boolean(entry.author);
}
