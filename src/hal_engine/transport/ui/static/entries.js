/** Shows any list of entries. It knows no client: what a person does goes to the `Host`. */

/** @import { Entry, TextEntry, UserEntry, Verdict } from "./hal-client.js" */
/** @import { PluginViews } from "./notes.js" */
import { clone, copyOnClick, find, findAs, setChildren, setText } from "./dom.js";
import { showFiles } from "./files.js";
import { TurnNotes } from "./notes.js";
import { Prose } from "./prose.js";
import { toolView } from "./tool.js";

/**
 * @typedef {object} Host
 * @property {PluginViews} pluginViews
 * @property {(prose: Prose) => void} render
 * @property {(id: string) => Promise<Blob>} file
 * @property {(error: unknown) => void} report
 * @property {Owner} [owner] Absent for someone who only reads the chat.
 * @property {(element: HTMLElement, sessionId: string) => EntryList} nest A list for a child's entries.
 * @property {boolean} [isChild] Its user entry is the task that it was given.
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
    for (const shown of this.#shown.toReversed()) {
      if (!shown?.view.noteViews) continue;
      const { entry, view } = shown;
      const container = shown.view.noteViews;
      if (entry.role === "assistant" && !entry.author) {
        if (isLastAnswer && !entry.isStreaming) underAnswer = container;
        else if (container.firstChild) container.replaceChildren();
        isLastAnswer = false;
      } else if (entry.role === "user") {
        const turn = this.#turns.get(view) ?? new TurnNotes();
        this.#turns.set(view, turn);
        turn.show(container, "underMessage", views, entry.notes ?? {});
        if (underAnswer) turn.show(underAnswer, "underAnswer", views, entry.notes ?? {});
        underAnswer = undefined;
        isLastAnswer = true;
      }
    }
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

/** @param {Host} host @param {number} index @returns {View<UserEntry>} */
function userView(host, index) {
  const element = clone("user");
  const [bubble, form, edit] = [".bubble", "form", ".edit"].map((selector) => find(element, selector));
  const field = findAs(form, "textarea", HTMLTextAreaElement);
  const cancel = () => {
    form.hidden = true;
    edit.focus();
  };
  copyOnClick(find(element, ".copy"), () => bubble.textContent ?? "");
  edit.onclick = () => {
    field.value = bubble.textContent ?? "";
    form.hidden = false;
    field.focus();
  };
  find(form, ".cancel").onclick = cancel;
  field.onkeydown = ({ key }) => key !== "Escape" || cancel();
  form.onsubmit = (event) => {
    event.preventDefault();
    if (field.value.trim()) host.askAgain?.(index, field.value);
  };
  return {
    element,
    noteViews: find(element, ".note-views"),
    update(entry) {
      const { content, attachments = [], schedule } = entry;
      element.ariaLabel = host.isChild ? "Task" : schedule ? "Scheduled message" : host.owner ? "You" : "Customer";
      edit.hidden = !host.askAgain || Boolean(schedule);
      setText(find(element, ".sender"), schedule ? `Sent by the schedule “${schedule}”` : (host.byline?.(entry) ?? ""));
      setText(bubble, content);
      showFiles(find(element, ".files"), host, attachments);
    },
  };
}

/** @param {Host} host @param {number} index @returns {View<TextEntry>} */
function assistantView(host, index) {
  const element = clone("assistant");
  const prose = new Prose(find(element, ".prose"));
  const [again, cutShort] = [find(element, ".again"), find(element, ".cut-short")];
  let text = "";
  copyOnClick(find(element, ".copy"), () => text);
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
      element.ariaLabel = author || "Assistant";
      element.classList.toggle("post", Boolean(author));
      setText(find(element, ".sender"), host.byline?.(entry) ?? author ?? "");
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
      setText(find(element, "summary"), isStreaming ? "Thinking…" : "Thoughts");
      setText(find(element, "div"), content.trim());
    },
  };
}
