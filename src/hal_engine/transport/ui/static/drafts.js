/** Keeps what is in the message box, for each user and chat. Text outlasts a reload, and files last as long as the page. */

/** @import { Composer } from "./composer.js" */
import { store, stored, storedKeys } from "./storage.js";

const PREFIX = `hal-draft:${new URL(".", import.meta.url)}:`;
const KEEP_MS = 30 * 86_400_000;

export class Drafts {
  #composer;
  /** @type {string | null} */
  #user = null;
  /** @type {string | null} Null for a new chat. */
  #chat = null;
  /** @type {Map<string, {text: string, files: File[]}>} This user's, for what storage does not hold. */
  #inMemory = new Map();

  /** @param {Composer} composer */
  constructor(composer) {
    this.#composer = composer;
    composer.onChange = () => this.#save();
    for (const key of storedKeys(PREFIX)) if (!(Date.now() - read(key).savedAt < KEEP_MS)) store(key, null);
  }

  /** What was typed before the first user was known is theirs. @param {string} user @param {string | null} chat */
  signIn(user, chat) {
    const typed = this.#user ? { text: "", files: [] } : this.#composer.draft;
    this.#user = user;
    this.#inMemory.clear();
    this.open(chat);
    this.#composer.restore(typed.text, typed.files);
  }

  /** Until a user is known, the box may pass to anybody, so a refused token empties it. */
  dropUnclaimed() {
    if (!this.#user) this.#composer.draft = { text: "", files: [] };
  }

  /** Puts that chat's draft in the box. @param {string | null} chat */
  open(chat) {
    this.#chat = chat;
    if (this.#user) this.#composer.draft = this.#load();
  }

  /** The draft in the box goes along to that chat, as when a new chat gets its id. @param {string | null} chat */
  moveTo(chat) {
    this.forget(this.#chat);
    this.#chat = chat;
    const { text, files } = this.#load();
    this.#composer.restore(text, files);
  }

  /** @param {string | null} chat */
  forget(chat) {
    store(this.#key(chat), null);
    this.#inMemory.delete(this.#key(chat));
  }

  forgetAll() {
    for (const key of storedKeys(`${PREFIX}${this.#user}:`)) store(key, null);
  }

  #load() {
    const key = this.#key(this.#chat);
    return this.#inMemory.get(key) ?? { text: read(key).text, files: [] };
  }

  #save() {
    if (!this.#user) return;
    const { draft } = this.#composer;
    const key = this.#key(this.#chat);
    this.#inMemory.set(key, draft);
    store(key, draft.text && `${Date.now()} ${draft.text}`);
  }

  /** @param {string | null} chat */
  #key(chat) {
    return `${PREFIX}${this.#user}:${chat ?? ""}`;
  }
}

/** @param {string} key */
function read(key) {
  const value = stored(key) ?? "";
  return { savedAt: parseInt(value), text: value.slice(value.indexOf(" ") + 1) };
}
