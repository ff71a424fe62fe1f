/** The open chat: its entries, what is on its way, and how the last turn ended. */

/** @import { Entry, ErrorFrame, Frame, HalClient, StreamEnd, TextEntry } from "./hal-client.js" */
/** @import { Host } from "./entries.js" */
/** @import { Notice } from "./notice.js" */
import { showAgents } from "./agents.js";
import { announce, clone, find, setText } from "./dom.js";
import { EntryList } from "./entries.js";
import { look, setSentence, t } from "./look.js";
import { Markdown } from "./markdown.js";
import { explain } from "./notice.js";
import { showChoices } from "./prompts.js";
import { Ratings } from "./ratings.js";
import { follow } from "./scroll.js";
import { Working } from "./working.js";

/**
 * @typedef {Pick<Host, "pluginViews" | "drawCard"> & {notice: Notice, send: (content: string) => void,
 *   retry: () => void, askAgain: (index: number, content?: string) => void}} Actions
 */

const MAX_EXAMPLES = 6;
const MAX_ANNOUNCED_CHARS = 2_000;

export class Conversation {
  /** @type {string[]} Offered after the tools' own. */
  moreExamples = [];
  ratings;
  toBottom;
  #root;
  #client;
  #actions;
  #entries;
  #working;
  #firstIndex = 0;
  /** The entries before this one are history, which is not read out. */
  #firstNewIndex = 0;
  /** @type {Omit<StreamEnd, "type"> | undefined} */
  #ending;
  /** @type {ErrorFrame | undefined} The latest. A failed turn's comes just before its ending. */
  #error;

  /** @param {HTMLElement} root @param {HalClient} client @param {Actions} actions */
  constructor(root, client, actions) {
    const markdown = new Markdown(client);
    const { pluginViews, drawCard, askAgain, notice } = actions;
    this.#root = root;
    this.#client = client;
    this.#actions = actions;
    this.#working = new Working(root, client);
    this.ratings = new Ratings(client, notice.report);
    const waitingCall = () => root.querySelector(".prompt form")?.closest(".tool");
    this.toBottom = follow(find(root, "#scroller"), find(root, "#latest"), waitingCall);
    /** @type {Host} */
    const host = {
      pluginViews,
      drawCard,
      render: (prose) => markdown.render(prose),
      file: (id, child) => client.file(id, child),
      request: (path, child) => client.request(`chats/${encodeURIComponent(child ?? client.sessionId ?? "")}/${path}`),
      owner: client,
      report: notice.report,
    };
    const rating = (/** @type {number} */ index) => this.ratings.control(index);
    this.#entries = new EntryList(find(root, "#entries"), { ...host, askAgain, rating });
    find(root, "#earlier").onclick = () => client.loadEarlier();
    find(root, "#ending button").onclick = () => {
      if (this.#ending?.status === "failed") actions.retry();
      else askAgain(client.entries.length - 1);
    };
  }

  refreshNotes() {
    this.#entries.refreshNotes();
  }

  /** @param {Frame} frame */
  receive(frame) {
    if (frame.type !== "pong") this.#working.restart();
    // The client announces no change for a text that grows.
    if (frame.type === "entry_delta" || frame.type === "child") return this.#showEntries();
    if (frame.type === "connected") {
      this.#ending = frame.lastTurn;
      this.#firstNewIndex = frame.entryCount ?? 0;
    }
    if (frame.type === "error") this.#error = frame;
    if (frame.type === "entry_upsert" && frame.index >= this.#firstNewIndex && isPost(frame.entry)) {
      announce(`${frame.entry.author}: ${frame.entry.content.slice(0, MAX_ANNOUNCED_CHARS)}`);
    }
    if (frame.type === "chat_held" && !frame.heldBy) announce(t("handed_back"));
    if (frame.type !== "stream_end" || !frame.turnId) return;
    this.#ending = { ...frame, error: frame.status === "failed" ? this.#error : undefined };
    const last = this.#client.entries.at(-1);
    if (frame.status === "done" && last?.role === "assistant" && !last.author && !this.#client.heldBy) {
      announce(last.content.slice(0, MAX_ANNOUNCED_CHARS));
    }
  }

  show() {
    const root = this.#root;
    const { entries, pending, status, heldBy, busy, decisions, sessionId } = this.#client;
    find(root, "#held").hidden = !heldBy;
    if (heldBy) setSentence(find(root, "#held span"), "held", { name: heldBy });
    find(root, "#entries").classList.toggle("idle", !busy);
    this.#showEarlier();
    this.#showEntries();
    this.#showEnding();
    showChoices(root, decisions, status === "open");
    showAgents(root, this.#client);
    find(root, "#outbox").replaceChildren(
      ...pending.map(({ content, attachments, queued }) =>
        clone("unsent", {
          ".bubble": content.trim() ? content : attachments.map(({ name }) => name).join(", "),
          ".note": t(queued ? "queued" : status === "open" ? "sending" : "sent_later"),
        }),
      ),
    );
    const isEmpty = !entries.length && !pending.length && (status === "open" || !sessionId);
    find(root, "#welcome").hidden = !isEmpty;
    if (isEmpty) this.#showExamples();
  }

  /** Entries that come in above must not move the one that the reader is looking at. */
  #showEarlier() {
    const { firstIndex, status } = this.#client;
    const button = /** @type {HTMLButtonElement} */ (find(this.#root, "#earlier"));
    const first = firstIndex < this.#firstIndex ? this.#root.querySelector("#entries > *") : null;
    const top = first?.getBoundingClientRect().top ?? 0;
    this.#firstIndex = firstIndex;
    button.hidden = !firstIndex;
    button.disabled = status !== "open";
    if (!first) return;
    this.#showEntries();
    if (first.isConnected) find(this.#root, "#scroller").scrollTop += first.getBoundingClientRect().top - top;
  }

  #showEntries() {
    this.#entries.show(this.#client.entries);
    this.#working.show();
  }

  #showEnding() {
    const { busy, entries, heldBy } = this.#client;
    // A takeover stops the model, and once a person answers there is nothing to try again.
    const isWithPerson = heldBy !== null || isPost(entries.at(-1));
    const ending = busy || !entries.length || isWithPerson ? undefined : this.#ending;
    const element = find(this.#root, "#ending");
    const text = ending?.error ? explain(ending.error) : ending?.status === "stopped" ? t("turn_stopped") : "";
    // A failed turn's error came as a notice first.
    if (text && element.hidden && text === find(this.#root, "#notice span").textContent) this.#actions.notice.dismiss();
    element.hidden = !text;
    element.classList.toggle("problem", Boolean(ending?.error));
    setText(find(element, "span"), text);
  }

  #showExamples() {
    const element = find(this.#root, "#examples");
    const prompts = look.suggestions ?? [...this.#client.examplePrompts, ...this.moreExamples].slice(0, MAX_EXAMPLES);
    if (element.textContent === prompts.join("")) return;
    element.replaceChildren(
      ...prompts.map((prompt) =>
        Object.assign(clone("button", { button: prompt }), { onclick: () => this.#actions.send(prompt) }),
      ),
    );
  }
}

/** @param {Entry | null | undefined} entry @returns {entry is TextEntry & {author: string}} */
function isPost(entry) {
  return entry?.role === "assistant" && Boolean(entry.author);
}
