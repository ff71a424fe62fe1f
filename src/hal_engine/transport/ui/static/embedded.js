/** A chat inside the shadow root of a `<hal-chat>`, with what the host page gives it. */

/** @import { BrowserTool, Options } from "./hal-client.js" */
/** @import { DrawCard } from "./cards.js" */
/** @import { Look } from "./look.js" */
import { Cards } from "./cards.js";
import { Chat } from "./chat.js";
import { addMarkup, find } from "./dom.js";
import { HalClient } from "./hal-client.js";
import { applyLook, html, setLook } from "./look.js";
import { iconButton } from "./markup.js";
import { store, stored } from "./storage.js";
import { shadowSheet } from "./styles.js";

/**
 * @typedef {HTMLElement & {context?: unknown}} HostElement
 * @typedef {{close: (() => void) | undefined, onNews: () => void}} Launcher
 */

/** @param {HostElement} host @param {HTMLElement} panel @param {Look} look @param {Launcher} launcher */
export async function embed(host, panel, look, launcher) {
  const sheets = await Promise.all(["page.css", "prose.css"].map((name) => shadowSheet(new URL(name, import.meta.url))));
  const root = /** @type {ShadowRoot} */ (host.shadowRoot);
  root.adoptedStyleSheets = [...sheets, ...root.adoptedStyleSheets];
  setLook(look);
  applyLook(panel);
  panel.classList.add("ready");
  panel.replaceChildren();
  return new Embedded(host, panel, launcher);
}

export class Embedded {
  /** @type {Options["token"]} */
  #token;
  #client;
  #chat;
  #cards;

  /** @param {HostElement} host @param {HTMLElement} panel @param {Launcher} launcher */
  constructor(host, panel, { close, onNews }) {
    const tenant = host.getAttribute("tenant") ?? undefined;
    const chatKey = `hal-chat:${new URL(".", import.meta.url)}:${host.id}:${tenant ?? ""}`;
    const isGuest = host.hasAttribute("guest") && host.getAttribute("guest") !== "false";
    const client = new HalClient({
      token: () => (typeof this.#token === "function" ? this.#token() : this.#token),
      context: () => (typeof host.context === "function" ? host.context() : host.context),
      guest: isGuest && { tenant },
      sessionId: stored(chatKey),
      storage: true,
      tail: 100,
    });
    this.#client = client;
    this.#cards = new Cards(host);
    this.#chat = new Chat(panel, client, {
      onMove: (chat) => store(chatKey, chat),
      drawCard: (element, call) => this.#cards.draw(element, call),
    });
    addMarkup(panel, `
      <div id="signed-out" hidden>
        ${iconButton("close", "close_chat")}
        <p role="status">${html("sign_in_first")}</p>
        <button class="secondary">${html("try_again")}</button>
      </div>`);
    const signedOut = find(panel, "#signed-out");
    find(signedOut, ".secondary").onclick = () => this.#chat.signInAgain();
    for (const button of [find(panel, "#close-chat"), find(signedOut, ".close_chat")]) {
      Object.assign(button, { hidden: !close, onclick: close });
    }
    client.addEventListener("change", () => {
      signedOut.hidden = this.#chat.isShown;
      find(signedOut, "p").hidden = find(signedOut, ".secondary").hidden = client.status !== "unauthorized";
      this.#cards.removeOrphans();
    });
    client.addEventListener("entry", onNews);
  }

  get token() {
    return this.#token;
  }

  /** Another token may be another user's, so the chat signs in again. */
  set token(token) {
    const hasChanged = token !== this.#token;
    this.#token = token;
    if (hasChanged && this.#client.status !== "closed") this.#chat.signInAgain();
  }

  start() {
    this.#chat.start();
  }

  stop() {
    this.#chat.stop();
  }

  focus() {
    this.#chat.focus();
  }

  /** @param {string} text */
  send(text) {
    this.#chat.send(text);
  }

  /** @param {BrowserTool} tool */
  registerTool(tool) {
    return this.#client.registerTool(tool);
  }

  /** @param {string} toolName @param {DrawCard} draw */
  registerCard(toolName, draw) {
    return this.#cards.register(toolName, draw);
  }
}
