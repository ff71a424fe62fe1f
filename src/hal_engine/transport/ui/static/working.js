/** The dots that show while the model is at work, with a word on why it is slow. */

/** @import { HalClient } from "./hal-client.js" */
import { find, setText } from "./dom.js";
import { t } from "./look.js";

const PATIENCE_MS = 15_000;
const ACTIVE_CALL = '[data-status="running"], [data-status^="awaiting"]:not([data-status="awaiting_staff"])';

export class Working {
  #root;
  #client;
  #timer = 0;
  #isSlow = false;

  /** @param {HTMLElement} root @param {HalClient} client */
  constructor(root, client) {
    this.#root = root;
    this.#client = client;
  }

  /** The turn has moved, so the wait starts again. */
  restart() {
    this.#isSlow = false;
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => {
      this.#isSlow = true;
      this.show();
    }, PATIENCE_MS);
  }

  show() {
    const { busy, heldBy, retrying, status } = this.#client;
    const has = (/** @type {string} */ selector) => this.#root.querySelector(`#entries > :is(${selector})`) !== null;
    const reason = status !== "open" ? "" : retrying ? t("retrying") : this.#isSlow ? t("still_waiting") : "";
    const isEvident = has(ACTIVE_CALL) || (has('[aria-busy="true"]') && !reason);
    const element = find(this.#root, "#working");
    element.hidden = !busy || heldBy !== null || isEvident;
    setText(find(element, ".note"), element.hidden ? "" : reason);
  }
}
