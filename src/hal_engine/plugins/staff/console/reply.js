/** Taking a chat over, writing to its customer, and handing it back. */

/** @import { Api } from "./api.js" */
/** @import { Chat, Me } from "./types.js" */
import { find, findAs, setText } from "../dom.js";
import { growToFit, sendOnEnter } from "../composer.js";
import { dismiss, report } from "../notice.js";
import { chatPath } from "./api.js";
import { isSame } from "./approval.js";
import { Drafts } from "./drafts.js";
import { when } from "./format.js";

export class Reply {
  #form = findAs(document, "#reply", HTMLFormElement);
  #field = findAs(this.#form, "textarea", HTMLTextAreaElement);
  #sendButton = findAs(this.#form, "button", HTMLButtonElement);
  #holdButton = find(document, "#hold");
  /** @type {Chat | null} */
  #chat = null;
  /** Each action waits for the one before, so that replies keep their order and none follows the hand-back. */
  #actions = Promise.resolve();
  #isRenewing = false;
  #drafts;
  #api;
  #me;
  #onActed;

  /** @param {Api} api @param {Me} me @param {() => void} onActed */
  constructor(api, me, onActed) {
    this.#api = api;
    this.#me = me;
    this.#onActed = onActed;
    this.#drafts = new Drafts(me);
    this.#field.onkeydown = (event) => sendOnEnter(event, this.#form);
    this.#field.oninput = () => {
      if (this.#chat) this.#drafts.write(this.#chat.sessionId, this.#field.value);
      this.#fit();
      this.#renew();
    };
    this.#form.onsubmit = (event) => {
      event.preventDefault();
      this.#send();
    };
    this.#holdButton.onclick = ({ detail: clicks }) => {
      const [chat, action] = [this.#chat, this.#isMine ? "release" : "take"];
      if (!chat || clicks > 1) return;
      this.#act(() => api.post(`${chatPath(chat.sessionId)}/${action}`));
      if (action === "take") this.#field.focus();
    };
  }

  get #isMine() {
    return this.#chat?.hold ? isSame(this.#chat.hold.by, this.#me) : false;
  }

  get #isAnothers() {
    return Boolean(this.#chat?.hold) && !this.#isMine;
  }

  /** The box's text changes only when the chat does, so no update loses a word. @param {Chat | null} chat */
  show(chat) {
    if (chat && chat.sessionId !== this.#chat?.sessionId) this.#field.value = this.#drafts.read(chat.sessionId).text;
    this.#chat = chat;
    this.#form.hidden = !chat || chat.parentId !== null;
    this.#holdButton.hidden = this.#form.hidden || this.#isAnothers;
    this.#holdButton.className = this.#isMine ? "secondary" : "primary";
    setText(this.#holdButton, this.#isMine ? "Hand back" : "Take over");
    setText(this.#sendButton, chat?.hold ? "Send" : "Take over and send");
    setText(find(document, "#holder"), chat ? this.#whoAnswers(chat) : "");
    this.#fit();
  }

  /** @param {Chat} chat */
  #whoAnswers({ hold, turns, endings }) {
    if (!hold) return "The assistant has this chat.";
    if (!this.#isMine) return `${hold.author} has this chat until ${when(hold.expiresAt)}.`;
    if (turns.length > endings.length) return "You have this chat. A reply appears once the running turn has ended.";
    return `You have this chat until ${when(hold.expiresAt)}. Writing keeps it.`;
  }

  /** The text stays in the box until the server has it. */
  #send() {
    if (!this.#chat || this.#sendButton.disabled) return;
    const { sessionId } = this.#chat;
    const isHeld = this.#isMine;
    const text = this.#field.value;
    const { id } = this.#drafts.read(sessionId);
    this.#form.ariaBusy = "true";
    this.#fit();
    this.#field.focus();
    this.#act(async () => {
      try {
        if (!isHeld) await this.#api.post(`${chatPath(sessionId)}/take`);
        await this.#api.post(`${chatPath(sessionId)}/messages`, { content: text, id });
        const now = this.#drafts.read(sessionId).text;
        const rest = now.startsWith(text) ? now.slice(text.length) : now;
        this.#drafts.write(sessionId, rest);
        if (this.#chat?.sessionId === sessionId) this.#field.value = rest;
      } finally {
        this.#form.ariaBusy = null;
        this.#fit();
      }
    });
  }

  /** Typing a long reply must not lose the hold, so it is renewed once half of it has passed. */
  #renew() {
    const chat = this.#chat;
    if (!chat?.hold || !this.#isMine || this.#isRenewing) return;
    if (Date.parse(chat.hold.expiresAt) - Date.now() > this.#me.holdSeconds * 500) return;
    this.#isRenewing = true;
    setTimeout(() => (this.#isRenewing = false), this.#me.holdSeconds * 100);
    // If this fails, sending says why.
    this.#actions = this.#actions.then(() => this.#api.post(`${chatPath(chat.sessionId)}/take`)).catch(() => {});
  }

  /** @param {() => Promise<unknown>} action */
  #act(action) {
    dismiss();
    this.#actions = this.#actions.then(action).catch(report).then(this.#onActed);
  }

  #fit() {
    growToFit(this.#field);
    this.#sendButton.disabled = !this.#field.value.trim() || this.#isAnothers || this.#form.ariaBusy !== null;
  }
}
