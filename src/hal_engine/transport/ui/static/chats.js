/** The list of the user's chats, with one row for all versions of a chat, and the header of the open one. */

/** @import { Conversation, HalClient } from "./hal-client.js" */
import { clone, find, findAs, setChildren, setText } from "./dom.js";
import { look, setSentence, t } from "./look.js";
import { showTime } from "./time.js";

/**
 * @typedef {object} ListHost
 * @property {(chat: string) => void} goTo
 * @property {(error: unknown) => void} report
 * @property {(chats: string[]) => Promise<string>} eraseWarning
 * @property {(chat: string) => void} onErase
 * @property {(chat: string) => string} [link]
 * @property {(title: string) => void} [onTitle]
 */

const PAGE = 50;
const SEARCH_PAUSE_MS = 250;

export class ChatList {
  #root;
  #client;
  #host;
  #search;
  /** @type {Map<string, HTMLElement>} By family. */
  #rows = new Map();
  /** @type {Conversation[]} */
  #listed = [];
  /** @type {Conversation[]} The family of the open chat, oldest first. It may be too old to be listed. */
  #versions = [];
  #pages = 1;
  #loads = 0;

  /** @param {HTMLElement} root @param {HalClient} client @param {ListHost} host */
  constructor(root, client, host) {
    this.#root = root;
    this.#client = client;
    this.#host = host;
    this.#search = findAs(root, "#search", HTMLInputElement);
    let timer = 0;
    this.#search.oninput = () => {
      clearTimeout(timer);
      timer = setTimeout(() => this.#load().catch(host.report), SEARCH_PAUSE_MS);
    };
    find(root, "#older").onclick = () => {
      this.#pages += 1;
      this.#load().catch(host.report);
    };
  }

  /** A failure leaves the list as it was: the header says when the server is away. */
  refresh() {
    this.#load().catch(() => {});
  }

  clear() {
    this.#search.value = "";
    this.#pages = 1;
    this.#versions = [];
    this.#showRows([]);
  }

  /** @param {boolean} isStored A new chat has no versions to ask for. */
  async loadVersions(isStored) {
    const open = this.#client.sessionId;
    const versions = isStored ? await this.#client.versions().catch(() => this.#versions) : [];
    if (open !== this.#client.sessionId) return;
    this.#versions = versions;
    this.showOpen();
  }

  /** Marks the open chat's row, and fills the header. */
  showOpen() {
    const { sessionId, entries } = this.#client;
    const open = [...this.#listed, ...this.#versions].find((chat) => chat.sessionId === sessionId);
    for (const [family, row] of this.#rows) find(row, "a").ariaCurrent = family === open?.family ? "page" : null;
    const title = open?.title || open?.preview || "";
    const untitled = this.#host.link ? t(entries.length ? "chat" : "new_chat") : look.title;
    setText(find(this.#root, "#title"), title || untitled);
    this.#host.onTitle?.(title);

    const at = this.#versions.findIndex((chat) => chat.sessionId === sessionId);
    find(this.#root, "#versions").hidden = at < 0 || this.#versions.length < 2;
    setText(find(this.#root, "#versions span"), t("count_of", { count: at + 1, total: this.#versions.length }));
    this.#offer(".previous_version", this.#versions[at - 1]);
    this.#offer(".next_version", this.#versions[at + 1]);
  }

  /** @param {string} selector @param {Conversation | undefined} version */
  #offer(selector, version) {
    const button = findAs(this.#root, selector, HTMLButtonElement);
    button.disabled = !version;
    button.onclick = () => version && this.#host.goTo(version.sessionId);
  }

  async #load() {
    const load = ++this.#loads;
    const text = this.#search.value.trim();
    const chats = await (text ? this.#matching(text) : this.#latest());
    if (load !== this.#loads) return;
    // A search must not take the open chat's title away.
    const open = this.#listed.filter(({ sessionId }) => sessionId === this.#client.sessionId);
    if (!this.#versions.length) this.#versions = open;
    this.#showRows(chats);
    find(this.#root, "#older").hidden = Boolean(text) || chats.length < this.#pages * PAGE;
    find(this.#root, "#no-matches").hidden = !text || chats.length > 0;
  }

  async #latest() {
    /** @type {Conversation[]} */
    const chats = [];
    for (let page = 0; page < this.#pages && chats.length === page * PAGE; page++) {
      chats.push(...(await this.#client.list({ limit: PAGE, before: chats.at(-1) })));
    }
    return chats;
  }

  /** @param {string} text @returns {Promise<Conversation[]>} */
  async #matching(text) {
    return (await this.#client.request(`ui/api/search?${new URLSearchParams({ text })}`)).json();
  }

  /** @param {Conversation[]} chats Last active first. */
  #showRows(chats) {
    /** @type {Map<string, Conversation[]>} */
    const families = new Map();
    for (const chat of chats) families.set(chat.family, [...(families.get(chat.family) ?? []), chat]);
    this.#listed = chats;
    this.#rows = new Map([...families].map(([family, versions]) => [family, this.#row(versions)]));
    setChildren(find(this.#root, "#chats"), [...this.#rows.values()]);
    this.showOpen();
  }

  /** @param {Conversation[]} versions The row leads to the first. */
  #row(versions) {
    const { sessionId, family, title, preview, entryCount, updatedAt } = versions[0];
    const row = this.#rows.get(family) ?? clone("chat");
    const name = title || preview || t(entryCount ? "chat" : "new_chat");
    const link = findAs(row, "a", HTMLAnchorElement);
    link.href = this.#host.link?.(sessionId) ?? "#";
    link.onclick = (event) => {
      if (this.#host.link && (event.ctrlKey || event.metaKey || event.shiftKey)) return;
      event.preventDefault();
      this.#host.goTo(sessionId);
    };
    setText(find(link, "bdi"), name);
    showTime(findAs(row, "time", HTMLTimeElement), updatedAt, true);
    find(row, ".waiting").hidden = !versions.some(({ waiting }) => waiting);
    find(row, ".rename").onclick = () => this.#rename(sessionId, name);
    find(row, ".delete").onclick = () => this.#erase(versions, name);
    return row;
  }

  /** @param {string} chat @param {string} name */
  #rename(chat, name) {
    const field = findAs(this.#root, "#rename input", HTMLInputElement);
    field.value = name;
    this.#confirm("#rename", chat, (version) => this.#client.rename(version, field.value));
    field.select();
  }

  /** @param {Conversation[]} versions @param {string} name */
  async #erase(versions, name) {
    const warning = find(this.#root, "#erase .warning");
    setSentence(find(this.#root, "#erase p"), "delete_warning", { title: name });
    setText(warning, await this.#host.eraseWarning(versions.map(({ sessionId }) => sessionId)));
    this.#confirm("#erase", versions[0].sessionId, async (version) => {
      await this.#client.erase(version);
      this.#host.onErase(version);
    });
  }

  /**
   * Asks in a dialog, and then acts on every version of the chat.
   * @param {string} selector @param {string} chat @param {(version: string) => Promise<unknown>} action
   */
  #confirm(selector, chat, action) {
    const dialog = findAs(this.#root, selector, HTMLDialogElement);
    dialog.returnValue = "";
    dialog.onclose = async () => {
      if (!dialog.returnValue) return;
      try {
        const versions = await this.#client.versions(chat);
        // The row's own version comes last, so that it is still the last active one afterwards.
        const others = versions.map(({ sessionId }) => sessionId).filter((version) => version !== chat);
        for (const version of [...others, chat]) await action(version);
      } catch (error) {
        this.#host.report(error);
      }
      this.refresh();
      this.loadVersions(this.#client.entries.length > 0);
    };
    dialog.showModal();
  }
}
