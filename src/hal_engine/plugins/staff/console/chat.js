/** One chat as staff see it. Its entries come from its event stream, and the rest from its trace. */

/** @import { Entry, Frame } from "../hal-client.js" */
/** @import { Host } from "../entries.js" */
/** @import { Api } from "./api.js" */
/** @import { Chat, Me, StaffAction } from "./types.js" */
import { announce, find, findAs, setChildren, setText } from "../dom.js";
import { EntryList } from "../entries.js";
import { saveFile } from "../files.js";
import { applyFrame, HalError } from "../hal-client.js";
import { Markdown } from "../markdown.js";
import { PluginViews } from "../notes.js";
import { report } from "../notice.js";
import { follow } from "../scroll.js";
import { chatPath, codeOf } from "./api.js";
import { approvalCard, withSteadyCards } from "./approval.js";
import { create, dotted, fill, isolated, Kept } from "./elements.js";
import { when } from "./format.js";
import { Loader } from "./loader.js";
import { linkTo, linkToChat } from "./place.js";
import { Reply } from "./reply.js";
import { isUnresolved, Timeline } from "./timeline.js";

const TRACE_PAUSE_MS = 400;
const SOON_MS = 3_000;
const MAX_ANNOUNCED_CHARS = 500;
/** The lists of a trace, which a long chat sends in parts. */
const LISTS = /** @type {const} */ ([
  "turns", "messages", "modelCalls", "toolCalls", "verdicts", "decisions", "notes", "staffActions", "endings",
]);
/** @type {Record<StaffAction["action"], string>} */
const ACTIONS = {
  read: "read the chat",
  take: "took over",
  release: "handed back",
  write: "wrote to the customer",
  allow: "allowed a call",
  deny: "denied a call",
};

export class ChatView {
  element = find(document, "#chat");
  /** @type {string | undefined} */
  id;
  /** @type {Chat | null} */
  #chat = null;
  /** @type {(Entry | null)[]} */
  #entries = [];
  #loader = new Loader(find(this.element, ".state"), TRACE_PAUSE_MS);
  #toBottom = follow(find(document, "#scroller"), find(document, "#latest"));
  #pluginViews = new PluginViews(document);
  #timeline = new Timeline();
  /** @type {Map<number, HTMLElement[]>} */
  #extras = new Map();
  /** @type {Kept<ReturnType<typeof approvalCard>>} */
  #approvals = new Kept();
  #resolveButton = find(document, "#resolve");
  #soon = 0;
  #list;
  #reply;
  #api;
  #me;

  /** @param {Api} api @param {Me} me */
  constructor(api, me) {
    this.#api = api;
    this.#me = me;
    this.#reply = new Reply(api, me, () => {
      this.refresh();
      this.#toBottom();
    });
    this.#resolveButton.onclick = ({ detail: clicks }) => clicks > 1 || this.#resolve().catch(report);
    find(document, "#save-case").onclick = ({ detail: clicks }) => clicks > 1 || this.#saveCase().catch(report);
    const markdown = new Markdown(api.client);
    /** @param {string | undefined} session @param {string} id */
    const file = async (session, id) =>
      (await api.request(`${chatPath(session ?? "")}/files/${encodeURIComponent(id)}`)).blob();
    /** @type {Host} */
    const host = {
      pluginViews: this.#pluginViews,
      render: (prose) => markdown.render(prose),
      file: (id, child) => file(child ?? this.id, id),
      report,
    };
    this.#list = new EntryList(find(document, "#entries"), {
      ...host,
      byline: (entry) => `${entry.role === "user" ? "Customer" : entry.author || "Assistant"} · ${when(entry.timestamp)}`,
    });
  }

  /** @param {string[]} files The plugins' modules and style sheets, as the server lists them. */
  loadViews(files) {
    // The timeline shows a handoff with its reason, in place of the line that the customer sees.
    this.#pluginViews.load(files.filter((file) => file !== "staff.js"), () => this.#list.refreshNotes());
  }

  /** @param {string | undefined} id */
  show(id) {
    this.element.hidden = !id;
    findAs(document, "#close", HTMLAnchorElement).href = linkToChat("");
    if (id === this.id) return;
    this.id = id;
    this.#clear();
    if (!id) return this.#loader.stop();

    /** @type {{position: number, part: Chat}[]} */
    const parts = [];
    const signal = this.#loader.start((signal) => this.#load(id, parts, signal));
    const onLink = (/** @type {unknown} */ problem) => codeOf(problem) === "NOT_FOUND" && this.refresh();
    this.#api.follow(`${chatPath(id)}/events`, signal, (frames) => this.#receive(frames), onLink);
    this.#toBottom();
  }

  refresh() {
    this.#loader.refresh();
  }

  /** For a change that is most likely to another chat. */
  refreshSoon() {
    this.#soon ||= setTimeout(() => {
      this.#soon = 0;
      this.refresh();
    }, SOON_MS);
  }

  focus() {
    find(this.element, "h2").focus();
  }

  async #resolve() {
    if (!this.id) return;
    await this.#api.post(`${chatPath(this.id)}/resolve`);
    announce("The chat is resolved.");
    this.focus();
    this.refresh();
  }

  async #saveCase() {
    const { id } = this;
    if (!id) return;
    saveFile(await (await this.#api.request(`${chatPath(id)}/case`)).blob(), `case-${id}.yaml`);
    announce("The test case is saved.");
  }

  #clear() {
    this.#resolveButton.hidden = true;
    this.#entries = [];
    this.#chat = null;
    this.#extras = new Map();
    this.#list.show([]);
    this.#reply.show(null);
    setText(find(document, "#chat-title bdi"), "Chat");
    for (const selector of ["#chat-facts", "#waiting", "#activity ul"]) find(document, selector).replaceChildren();
  }

  /** @param {Frame[]} frames */
  #receive(frames) {
    const isReplay = !this.#entries.length || frames[0].type === "connected";
    for (const frame of frames) {
      applyFrame(this.#entries, frame);
      if (!isReplay && frame.type === "entry_upsert" && frame.entry.role === "user") {
        announce(`Customer: ${frame.entry.content.slice(0, MAX_ANNOUNCED_CHARS)}`);
      }
    }
    // Text that grows, here or in a delegation, changes nothing in the trace.
    if (frames.some(({ type }) => type !== "entry_delta" && type !== "child")) {
      this.refresh();
      this.#placeExtras();
    }
    this.#list.show(this.#entries, this.#extras);
  }

  /**
   * Only a chat's last part can still change, so the earlier ones are read once.
   * @param {string} id @param {{position: number, part: Chat}[]} parts @param {AbortSignal} signal
   */
  async #load(id, parts, signal) {
    /** @type {number | null} */
    let position = parts.at(-1)?.position ?? 0;
    while (position !== null) {
      /** @type {Chat} */
      const part = await this.#api.get(chatPath(id), { position }, signal).catch((error) => {
        if (codeOf(error) !== "NOT_FOUND") throw error;
        this.#clear();
        throw new HalError("NOT_FOUND", "This chat was deleted, or is not one that you may read.");
      });
      signal.throwIfAborted();
      if (parts.at(-1)?.position === position) parts.pop();
      parts.push({ position, part });
      position = part.nextPosition;
    }
    const lists = LISTS.map((name) => [name, parts.flatMap(({ part }) => /** @type {unknown[]} */ (part[name]))]);
    this.#draw({ ...parts[parts.length - 1].part, ...Object.fromEntries(lists) });
    if (parts.every(({ part }) => !part.entries.length)) return "Nothing has been said in this chat yet.";
  }

  /** @param {Chat} chat */
  #draw(chat) {
    const { title, user, agent, parentId, createdAt } = (this.#chat = chat);
    setText(find(document, "#chat-title bdi"), title || "Untitled chat");
    const theirChats = { href: linkTo({ view: "search", user: user.id }), title: "All chats of this customer" };
    fill(
      find(document, "#chat-facts"),
      ...dotted(
        create("a", theirChats, isolated(user.id)),
        user.tenant !== (this.#me.tenant ?? null) && isolated(user.tenant ?? ""),
        agent !== "default" && isolated(agent),
        parentId && create("a", { href: linkToChat(parentId) }, "Delegated from this chat"),
        `Started ${when(createdAt)}`,
      ),
    );
    fill(find(document, "#activity ul"), ...chat.staffActions.toReversed().map(activity));
    this.#reply.show(chat);
    this.#resolveButton.hidden = !isUnresolved(chat);
    this.#placeExtras();
    this.#list.show(this.#entries, this.#extras);
    this.#drawApprovals(chat);
  }

  #placeExtras() {
    if (this.#chat) this.#extras = this.#timeline.place(this.#chat, this.#entries);
  }

  /** @param {Chat} chat */
  #drawApprovals({ approvals }) {
    const container = find(document, "#waiting");
    const hadFocus = container.contains(document.activeElement);
    this.#approvals.begin();
    const cards = approvals.map((approval) => {
      const make = () => approvalCard(this.#api, this.#me, approval, () => this.refresh());
      const card = this.#approvals.get(approval.toolCallId, make);
      card.update(approval);
      return card.element;
    });
    withSteadyCards(container, () => setChildren(container, cards));
    if (hadFocus && !container.contains(document.activeElement)) this.focus();
  }
}

/** @param {StaffAction} action */
function activity({ action, at, by }) {
  const words = by ? [isolated(by.id, "who"), ` ${ACTIONS[action]}`] : ["The hold ran out"];
  return create("li", "", create("span", "", ...words), create("time", { className: "note", dateTime: at }, when(at)));
}
