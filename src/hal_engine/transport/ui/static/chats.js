/** The list of the user's chats, and the title of the open one. */

/** @import { Conversation, HalClient } from "./hal-client.js" */
import { addressOf } from "./address.js";
import { clone, find, findAs, setChildren, setText } from "./dom.js";

const PAGE = 50;

export class ChatList {
  #client;
  #report;
  /** @type {Map<string, HTMLElement>} */
  #rows = new Map();
  #pages = 1;
  #loads = 0;

  /** @param {HalClient} client @param {(error: unknown) => void} report */
  constructor(client, report) {
    this.#client = client;
    this.#report = report;
    find(document, "#older").onclick = () => {
      this.#pages += 1;
      this.#load().catch(report);
    };
  }

  /** A failure leaves the list as it was: the header says when the server is away. */
  refresh() {
    this.#load().catch(() => {});
  }

  markOpen() {
    const open = this.#client.sessionId;
    for (const [id, row] of this.#rows) find(row, "a").ariaCurrent = id === open ? "page" : null;
    const title = this.#rows.get(open ?? "")?.querySelector("a")?.textContent;
    setText(find(document, "#title"), title ?? (this.#client.entries.length ? "Chat" : "New chat"));
    document.title = title ? `${title} · HAL Engine` : "HAL Engine";
  }

  async #load() {
    const load = ++this.#loads;
    /** @type {Conversation[]} */
    const chats = [];
    for (let page = 0; page < this.#pages && chats.length === page * PAGE; page++) {
      chats.push(...(await this.#client.list({ limit: PAGE, before: chats.at(-1) })));
    }
    if (load !== this.#loads) return;
    this.#rows = new Map(chats.map((chat) => [chat.sessionId, this.#row(chat)]));
    setChildren(find(document, "#chats"), [...this.#rows.values()]);
    find(document, "#older").hidden = chats.length < this.#pages * PAGE;
    this.markOpen();
  }

  /** @param {Conversation} chat */
  #row({ sessionId, title, preview }) {
    const row = this.#rows.get(sessionId) ?? clone("chat");
    const name = title || preview || "New chat";
    const link = findAs(row, "a", HTMLAnchorElement);
    link.href = addressOf(sessionId);
    setText(link, name);
    find(row, ".rename").onclick = () => {
      const field = findAs(document, "#rename input", HTMLInputElement);
      field.value = name;
      this.#confirm("#rename", () => this.#client.rename(sessionId, field.value));
      field.select();
    };
    find(row, ".erase").onclick = () => {
      setText(find(document, "#erase span"), name);
      this.#confirm("#erase", () => this.#client.erase(sessionId));
    };
    return row;
  }

  /** @param {string} selector @param {() => Promise<unknown>} action */
  #confirm(selector, action) {
    const dialog = findAs(document, selector, HTMLDialogElement);
    dialog.returnValue = "";
    dialog.onclose = () => {
      if (dialog.returnValue) action().then(() => this.refresh(), this.#report);
    };
    dialog.showModal();
  }
}
