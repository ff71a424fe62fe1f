/** A whole chat inside one element. It joins the list, the conversation and the message box to one client. */

/** @import { Frame, HalClient, ToolEntry } from "./hal-client.js" */
/** @import { TextKey } from "./look.js" */
import { chosenAgent } from "./agents.js";
import { ChatList } from "./chats.js";
import { Composer } from "./composer.js";
import { Conversation } from "./conversation.js";
import { find, findAs, setText } from "./dom.js";
import { Drafts } from "./drafts.js";
import { Drawer } from "./drawer.js";
import { addLayout } from "./layout.js";
import { look, setSentence, t } from "./look.js";
import { addSharedMarkup } from "./markup.js";
import { PluginViews } from "./notes.js";
import { noticeIn } from "./notice.js";
import { Panels } from "./panels.js";

/**
 * @typedef {object} Surroundings What differs between the page and the widget.
 * @property {(chat: string | null, isStep: boolean) => void} onMove Keeps the open chat for the next load.
 *   `isStep` says that the user went there, so a back button should return.
 * @property {(chat: string) => string} [link] An address that opens a chat. Only the page has such addresses.
 * @property {(title: string) => void} [onTitle]
 * @property {(element: HTMLElement, call: ToolEntry) => void} [drawCard] Fills the element if the host has a card.
 */

/** @type {Record<HalClient["status"], TextKey>} */
const STATUSES = {
  connecting: "connecting",
  open: "connected",
  reconnecting: "reconnecting",
  unauthorized: "offline",
  closed: "offline",
};
/** The mock calls the tool that a message names, and takes the argument from between the quotes. */
const HANDOFF_EXAMPLE = 'Hand me over to a human: "My parcel arrived broken"';
/** How often the list is read again, for chats that a schedule or another device has changed. */
const REFRESH_MS = 60_000;

export class Chat {
  /** @type {string | null} The open chat. A new one has no id until its first message. */
  id;
  #root;
  #client;
  #around;
  #notice;
  #drawer;
  #list;
  #conversation;
  #composer;
  #drafts;
  #views;
  #panels;
  /** @type {string | null} The key of the user whose chats are shown. */
  #user = null;
  /** While a new sign-in is not confirmed, the last user's chat stays hidden. */
  #isSigningIn = false;
  #isForking = false;
  #running = new AbortController();

  /** @param {HTMLElement} root @param {HalClient} client @param {Surroundings} around */
  constructor(root, client, around) {
    addSharedMarkup(root);
    addLayout(root, !around.link);
    setText(find(root, ".brand bdi"), look.title);
    setSentence(find(root, "#mock"), "mock", { command: "hal serve --model openai:MODEL" });
    this.id = client.sessionId;
    this.#root = root;
    this.#client = client;
    this.#around = around;
    const { report } = (this.#notice = noticeIn(root));
    this.#drawer = new Drawer(root);
    this.#views = new PluginViews(root.getRootNode());
    this.#panels = new Panels(root, client, this.#views, () => this.#list.refresh());
    this.#list = new ChatList(root, client, {
      ...around,
      report,
      goTo: (chat) => this.#goTo(chat),
      eraseWarning: (chats) => this.#panels.eraseWarning(chats),
      onErase: (chat) => this.#drafts.forget(chat),
    });
    this.#conversation = new Conversation(root, client, {
      notice: this.#notice,
      pluginViews: this.#views,
      drawCard: around.drawCard,
      send: (content) => this.send(content),
      retry: () => this.#retry(),
      askAgain: (index, content) => this.#askAgain(index, content),
    });
    this.#composer = new Composer(findAs(root, "#composer", HTMLFormElement), root, {
      send: (content, files) => this.send(content, files),
      stop: () => client.stop(),
      report,
    });
    this.#drafts = new Drafts(this.#composer);

    find(root, "#new-chat").onclick = () => this.#goTo(null);
    client.addEventListener("change", () => this.#show());
    client.addEventListener("frame", ({ detail }) => this.#receive(detail));
    client.addEventListener("delivered", () => this.#list.refresh());
    client.addEventListener("returned", ({ detail }) => this.#composer.restore(detail.content, detail.attachments));
    client.addEventListener("error", ({ detail }) => detail.code === "UNAUTHORIZED" || report(detail));
  }

  get isShown() {
    return !find(this.#root, "#app").hidden;
  }

  start() {
    const { signal } = (this.#running = new AbortController());
    const refresh = () => this.#client.status === "open" && !document.hidden && this.#list.refresh();
    const timer = setInterval(() => this.#root.checkVisibility() && refresh(), REFRESH_MS);
    signal.addEventListener("abort", () => clearInterval(timer));
    addEventListener("focus", refresh, { signal });
    this.#client.connect();
  }

  stop() {
    this.#running.abort();
    this.#client.close();
  }

  /** Connects with the client's current token, which may be another user's. */
  signInAgain() {
    this.#isSigningIn = true;
    this.#keepUnsaved();
    this.#client.close();
    this.#client.connect();
  }

  focus() {
    this.#composer.focus();
  }

  forgetDrafts() {
    this.#drafts.forgetAll();
  }

  /** @param {string} content @param {File[]} attachments @param {string} [agent] */
  async send(content, attachments = [], agent = chosenAgent(this.#root)) {
    this.#attend();
    try {
      const ending = await this.#client.send(content, { attachments, agent });
      if (ending.status === "rejected") this.#composer.restore(content, attachments);
    } catch (error) {
      if (Object(error).name === "HalError") return; // The chat was left or lost.
      // The host page's `context` could not be read.
      this.#notice.report(error);
      this.#composer.restore(content, attachments);
    }
  }

  /** @param {string | null} chat */
  open(chat) {
    this.#keepUnsaved();
    this.#drafts.open((this.id = chat));
    this.#drawer.close();
    this.#client.open(chat);
    this.#attend();
  }

  /** @param {string | null} chat */
  #goTo(chat) {
    if (chat !== this.id) this.#around.onMove(chat, true);
    this.open(chat);
  }

  /** An unsent message that the browser could not store goes back into its chat's draft. */
  #keepUnsaved() {
    if (this.#client.status === "open") return;
    for (const { content, attachments, queued, saved } of this.#client.pending.toReversed()) {
      if (!queued && !saved) this.#composer.restore(content, attachments);
    }
  }

  /** Turns to the end of the conversation, where something is about to happen. */
  #attend() {
    this.#notice.dismiss();
    this.#conversation.toBottom();
    this.focus();
  }

  #retry() {
    this.#attend();
    this.#client.retry();
  }

  /** Edit or regenerate, in a new version of the chat. @param {number} index @param {string} [content] */
  async #askAgain(index, content) {
    const client = this.#client;
    const start = client.entries.findLastIndex((entry, at) => at <= index && entry?.role === "user");
    const message = client.entries[start];
    if (this.#isForking || message?.role !== "user") return;
    this.#isForking = true;
    try {
      const { sessionId: from, agent } = client;
      const files = await Promise.all(
        (message.attachments ?? []).map(async ({ id, name }) => new File([await client.file(id)], name)),
      );
      if (client.sessionId !== from) return;
      const fork = await client.fork(start);
      if (client.sessionId === from) this.#drafts.moveTo(fork);
      this.#goTo(fork);
      this.send(content ?? message.content, files, agent);
    } catch (error) {
      this.#notice.report(error);
    } finally {
      this.#isForking = false;
    }
  }

  #show() {
    const { status, sessionId, entries, pending, busy } = this.#client;
    if (status === "open") this.#isSigningIn = false;
    if (status === "unauthorized") this.#drafts.dropUnclaimed();
    const isHidden = status === "unauthorized" || (this.#isSigningIn && (this.#user !== null || !this.isShown));
    find(this.#root, "#app").hidden = isHidden;
    if (isHidden) this.#closeDialogs();
    setText(find(this.#root, "#connection span"), t(STATUSES[status]));
    find(this.#root, "#connection").classList.toggle("live", status === "open");
    this.#composer.setBusy(busy);
    this.#conversation.show();
    this.#list.showOpen();

    const chat = entries.length || pending.length ? sessionId : null;
    if (chat === this.id || (status !== "open" && sessionId)) return;
    this.#drafts.moveTo((this.id = chat));
    this.#around.onMove(chat, false);
  }

  #closeDialogs() {
    for (const dialog of this.#root.querySelectorAll("dialog")) dialog.close();
  }

  /** @param {Frame} frame */
  #receive(frame) {
    this.#conversation.receive(frame);
    if (frame.type === "connected") this.#greet(frame.userKey, frame.resumed);
    const isFirstMessage = frame.type === "entry_upsert" && this.#client.entries.length === 1;
    const isWait = frame.type === "tool_status" && /^awaiting_(approval|answer)/.test(frame.status);
    const changesList = ["connected", "stream_end", "chat_titled", "chat_held"].includes(frame.type);
    if (changesList || isFirstMessage || isWait) this.#list.refresh();
  }

  /** @param {string} user @param {boolean} isResumed */
  #greet(user, isResumed) {
    const isAnother = this.#user !== null && this.#user !== user;
    const isGone = this.id !== null && !isResumed;
    if (user !== this.#user) this.#drafts.signIn((this.#user = user), isGone ? null : this.id);
    if (isAnother) {
      this.#list.clear();
      this.#closeDialogs();
      queueMicrotask(this.#notice.dismiss); // The client is about to report that it lost the last user's chat.
    } else if (isGone && this.#around.link && !this.#client.pending.length) {
      this.#notice.report(t("chat_gone"));
    }
    this.#list.loadVersions(isResumed);
    this.#loadInfo().catch(() => {}); // It is asked for again at the next connection.
  }

  async #loadInfo() {
    const info = await (await this.#client.request("ui/api/info")).json();
    this.#composer.setLimits(info);
    this.#views.load(info.views, () => {
      this.#conversation.refreshNotes();
      this.#panels.show();
    });
    find(this.#root, "#mock").hidden = !info.mock;
    const mockExamples = [...(info.staff ? [HANDOFF_EXAMPLE] : []), "Show me some Markdown"];
    this.#conversation.moreExamples = info.mock ? mockExamples : [];
    this.#conversation.show();
    if (info.staff) await this.#conversation.ratings.load();
  }
}
