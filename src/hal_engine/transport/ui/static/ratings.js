/** Thumbs up and down under each answer, with a comment. The server keeps them, so they outlast a reload. */

/** @import { Feedback, HalClient, Rating } from "./hal-client.js" */
import { announce, clone, find, findAs, onEscape, setText } from "./dom.js";
import { t } from "./look.js";

export class Ratings {
  #client;
  /** @type {Map<number, RatingControl>} By the index of an answer in the chat `#chat`. */
  #controls = new Map();
  /** @type {string | null} */
  #chat = null;
  #isOn = false;
  #report;

  /** @param {HalClient} client @param {(error: unknown) => void} report */
  constructor(client, report) {
    this.#client = client;
    this.#report = report;
  }

  /** Shows the thumbs, with the ratings that the open chat has so far. */
  async load() {
    const { sessionId, entries } = this.#client;
    this.#isOn = true;
    for (const control of this.#controls.values()) control.thumbs.hidden = false;
    if (!entries.length) return;
    const askedAt = performance.now();
    const stored = await this.#client.ratings();
    if (sessionId !== this.#client.sessionId) return;
    for (const index of new Set([...this.#controls.keys(), ...stored.map((each) => each.index)])) {
      this.control(index).restore(stored.find((each) => each.index === index) ?? {}, askedAt);
    }
  }

  /** @param {number} index */
  control(index) {
    if (this.#chat !== this.#client.sessionId) this.#controls.clear();
    this.#chat = this.#client.sessionId;
    const control =
      this.#controls.get(index) ??
      new RatingControl((rating, comment) => this.#client.rate(index, rating, comment), this.#report);
    control.thumbs.hidden = !this.#isOn;
    this.#controls.set(index, control);
    return control;
  }
}

class RatingControl {
  thumbs = clone("thumbs");
  comment = clone("comment");
  #form = find(this.comment, "form");
  #field = findAs(this.comment, "textarea", HTMLTextAreaElement);
  #store;
  #report;
  /** @type {Partial<Feedback>} */
  #stored = {};
  #storedAt = 0;
  #isStoring = false;

  /**
   * @param {(rating: Rating | null, comment?: string) => Promise<Feedback>} store
   * @param {(error: unknown) => void} report
   */
  constructor(store, report) {
    this.#report = report;
    this.#store = store;
    for (const button of this.thumbs.querySelectorAll("button")) {
      button.onclick = async () => {
        const rating = this.#stored.rating === button.value ? null : /** @type {Rating} */ (button.value);
        if (!(await this.#save(rating))) return;
        if (rating) this.#edit();
        else this.#form.hidden = true;
        this.#show();
      };
    }
    find(this.comment, "p button").onclick = () => {
      this.#field.value = this.#stored.comment ?? "";
      this.#edit();
    };
    find(this.#form, ".cancel").onclick = () => this.#close();
    this.#field.onkeydown = onEscape(() => this.#close());
    this.#form.onsubmit = async (event) => {
      event.preventDefault();
      if (!(await this.#save(this.#stored.rating ?? null, this.#field.value))) return;
      this.#close();
      announce(t("comment_sent"));
    };
    this.#show();
  }

  /** @param {Partial<Feedback>} stored @param {number} askedAt A rating given since then is newer, and stays. */
  restore(stored, askedAt) {
    if (askedAt < this.#storedAt) return;
    this.#stored = stored;
    this.#show();
  }

  /** @param {Rating | null} rating @param {string} [comment] @returns {Promise<boolean>} Whether it was stored. */
  async #save(rating, comment) {
    if (this.#isStoring) return false;
    this.#isStoring = true;
    try {
      this.#stored = await this.#store(rating, comment);
      this.#storedAt = performance.now();
      return true;
    } catch (error) {
      this.#report(error);
      return false;
    } finally {
      this.#isStoring = false;
    }
  }

  #edit() {
    this.#form.hidden = false;
    this.#show();
    this.#field.focus();
  }

  #close() {
    this.#form.hidden = true;
    this.#show();
    find(this.thumbs, `[value="${this.#stored.rating ?? "up"}"]`).focus();
  }

  #show() {
    const { rating, comment = "" } = this.#stored;
    for (const button of this.thumbs.querySelectorAll("button")) button.ariaPressed = String(button.value === rating);
    setText(find(this.comment, "q"), comment);
    find(this.comment, "p").hidden = !comment || !this.#form.hidden;
  }
}
