/** Shows any list of entries. It knows no client: what a person does goes to the `Host`. */

/** @import { Entry, TextEntry, ToolEntry, UserEntry, Verdict } from "./hal-client.js" */
/** @import { PluginViews, Turn } from "./notes.js" */
import { clone, copyOnClick, find, findAs, onEscape, setChildren, setText } from "./dom.js";
import { showFiles } from "./files.js";
import { setSentence, t } from "./look.js";
import { TurnNotes } from "./notes.js";
import { Prose } from "./prose.js";
import { showTime } from "./time.js";
import { toolView } from "./tool.js";

/**
 * @typedef {object} Host
 * @property {PluginViews} pluginViews
 * @property {(prose: Prose) => void} render
 * @property {(id: string, child?: string) => Promise<Blob>} file
 * @property {(path: string, child?: string) => Promise<Response>} [request] Gets a path under the chat's own.
 * @property {(error: unknown) => void} report
 * @property {Owner} [owner] Absent for someone who only reads the chat.
 * @property {string} [child] The session's id, if the entries are a child's. Its user entry is its task.
 * @property {((element: HTMLElement, call: ToolEntry) => void) | undefined} [drawCard]
 * @property {(index: number, content?: string) => void} [askAgain] Ask again for the message at or before `index`.
 * @property {(index: number) => {thumbs: HTMLElement, comment: HTMLElement}} [rating] An answer's rating control.
 * @property {(entry: UserEntry | TextEntry) => string} [byline] Who wrote an entry, in place of the usual words.
 */

/**
 * @typedef {object} Owner What only the chat's owner can do.
 * @property {(toolCallId: string, verdict: Verdict, reason?: string) => void} decide
 * @property {(toolCallId: string, content: string | string[]) => void} answer
 */

/**
 * @template T
 * @typedef {object} View
 * @property {HTMLElement} element
 * @property {(entry: T) => void} update
 * @property {HTMLElement} [noteViews] Where plugins draw under a message or an answer.
 * @property {() => void} [refreshNotes] Passes `EntryList.refreshNotes` on to a child's entries.
 */

/** By role. An entry of any other role is not shown. */
const VIEWS = { user: userView, assistant: assistantView, thinking: thinkingView, tool: toolView };

export class EntryList {
  #element;
  #host;
  /** @type {({entry: Entry, view: View<Entry>} | null)[]} */
  #shown = [];
  /** @type {WeakMap<View<Entry>, TurnNotes>} By the view of the message that began the turn. */
  #turns = new WeakMap();

  /** @param {HTMLElement} element @param {Host} host */
  constructor(element, host) {
    this.#element = element;
    this.#host = host;
  }

  /**
   * Touches only the entries that are not the same objects as last time.
   * @param {(Entry | null)[]} entries
   * @param {Map<number, HTMLElement[]>} [extras] Elements to put after the entry at each index.
   */
  show(entries, extras) {
    this.#shown = Array.from(entries, (entry, index) => {
      if (!entry || !(entry.role in VIEWS) || isBlank(entry)) return null;
      const before = this.#shown[index];
      if (before?.entry === entry) return before;
      const view =
        before && identity(before.entry) === identity(entry)
          ? before.view
          : /** @type {View<Entry>} */ (VIEWS[entry.role](this.#host, index));
      view.update(entry);
      return { entry, view };
    });
    setChildren(
      this.#element,
      this.#shown.flatMap((shown, index) => [...(shown ? [shown.view.element] : []), ...(extras?.get(index) ?? [])]),
    );
    this.#showNotes();
  }

  /** Draws the notes, children's too, that came before the module that draws them had loaded. */
  refreshNotes() {
    this.#showNotes();
    for (const shown of this.#shown) shown?.view.refreshNotes?.();
  }

  /** A turn's notes are on its user entry. Only the model's last answer shows any, once that has finished. */
  #showNotes() {
    const views = this.#host.pluginViews.all;
    /** @type {HTMLElement | undefined} */
    let underAnswer;
    let isLastAnswer = true;
    let isLatestTurn = true;
    for (const [index, shown] of [...this.#shown.entries()].reverse()) {
      if (!shown?.view.noteViews) continue;
      const { entry, view } = shown;
      const container = shown.view.noteViews;
      if (entry.role === "assistant" && !entry.author) {
        if (isLastAnswer && !entry.isStreaming) underAnswer = container;
        else if (container.firstChild) container.replaceChildren();
        isLastAnswer = false;
      } else if (entry.role === "user") {
        const turn = this.#turns.get(view) ?? new TurnNotes(this.#turnAt(index));
        this.#turns.set(view, turn);
        turn.show(container, "underMessage", views, entry.notes ?? {});
        if (underAnswer) turn.show(underAnswer, "underAnswer", views, entry.notes ?? {});
        container.classList.toggle("past", !isLatestTurn);
        underAnswer = undefined;
        isLastAnswer = true;
        isLatestTurn = false;
      }
    }
  }

  /** @param {number} index @returns {Turn} */
  #turnAt(index) {
    const { request, child } = this.#host;
    return { index, text: t, request: request && ((path) => request(path, child)) };
  }
}

/** @param {Entry} entry */
function isBlank(entry) {
  return "isStreaming" in entry && !/\S/.test(entry.content);
}

/** @param {Entry} entry */
function identity(entry) {
  return entry.role === "user" ? entry.messageId : entry.role === "tool" ? entry.toolCallId : entry.role;
}

/** Shows an entry's time, unless its byline does. @param {HTMLElement} element @param {Host} host @param {Entry} entry */
function stamp(element, host, { timestamp }) {
  const time = findAs(element, ".actions time", HTMLTimeElement);
  if (!host.byline && time.dateTime !== timestamp) showTime(time, timestamp);
}

/** @param {Host} host @param {number} index @returns {View<UserEntry>} */
function userView(host, index) {
  const element = clone("user");
  const [bubble, form, edit] = [".bubble", "form", ".edit"].map((selector) => find(element, selector));
  const field = findAs(form, "textarea", HTMLTextAreaElement);
  const cancel = () => {
    form.hidden = true;
    edit.focus();
  };
  copyOnClick(find(element, ".copy_message"), () => bubble.textContent ?? "");
  edit.onclick = () => {
    field.value = bubble.textContent ?? "";
    form.hidden = false;
    field.focus();
  };
  find(form, ".cancel").onclick = cancel;
  field.onkeydown = onEscape(cancel);
  form.onsubmit = (event) => {
    event.preventDefault();
    if (field.value.trim() || !field.required) host.askAgain?.(index, field.value);
  };
  return {
    element,
    noteViews: find(element, ".note-views"),
    update(entry) {
      const { content, attachments = [], schedule } = entry;
      element.ariaLabel = t(host.child ? "task" : schedule ? "scheduled_message" : host.owner ? "you" : "customer");
      edit.hidden = !host.askAgain || Boolean(schedule);
      if (schedule) setSentence(find(element, ".sender"), "sent_by_schedule", { name: schedule });
      else setText(find(element, ".sender"), host.byline?.(entry) ?? "");
      stamp(element, host, entry);
      setText(bubble, content);
      field.required = !attachments.length;
      bubble.hidden = find(element, ".copy_message").hidden = !content.trim();
      showFiles(find(element, ".files"), host, attachments);
    },
  };
}

/** @param {Host} host @param {number} index @returns {View<TextEntry>} */
function assistantView(host, index) {
  const element = clone("assistant");
  const prose = new Prose(find(element, ".prose"));
  const [again, cutShort] = [find(element, ".regenerate"), find(element, ".cut-short")];
  let text = "";
  copyOnClick(find(element, ".copy_answer"), () => text);
  again.onclick = () => host.askAgain?.(index);
  const rating = host.rating?.(index);
  if (rating) {
    again.before(rating.thumbs);
    element.append(rating.comment);
  }
  return {
    element,
    noteViews: find(element, ".note-views"),
    update(entry) {
      const { content, isStreaming, truncated, author } = entry;
      text = content;
      element.ariaLabel = author || t("assistant");
      element.classList.toggle("post", Boolean(author));
      setText(find(element, ".sender"), host.byline?.(entry) ?? author ?? "");
      stamp(element, host, entry);
      again.hidden = !host.askAgain || Boolean(author);
      element.ariaBusy = String(isStreaming);
      cutShort.hidden = !truncated;
      prose.set(content, isStreaming);
      host.render(prose);
    },
  };
}

/** @returns {View<TextEntry>} */
function thinkingView() {
  const element = clone("thinking");
  return {
    element,
    update({ content, isStreaming }) {
      element.ariaBusy = String(isStreaming);
      setText(find(element, "summary"), t(isStreaming ? "thinking" : "thoughts"));
      setText(find(element, "div"), content.trim());
    },
  };
}
