/**
 * The chat in any web page: `<hal-chat>` places it inline, and without one this script adds a launcher.
 * It is a classic script that holds only the launcher. The rest is loaded when a chat is first shown.
 */

/** @import { BrowserTool } from "./hal-client.js" */
/** @import { DrawCard } from "./cards.js" */
/** @import { Embedded } from "./embedded.js" */
/** @import { Look } from "./look.js" */

(() => {
  if (customElements.get("hal-chat")) return;
  const script = document.currentScript;
  if (!(script instanceof HTMLScriptElement)) throw new Error("Load widget.js without type=module.");
  const base = new URL(".", script.src);
  const OPEN_KEY = `hal-open:${base}`;

  // In a shadow root, `!important` wins over the host page, and any other rule for `:host` gives way to it.
  const STYLES = `
    :host { display: block; height: 600px; }
    :host([launcher]) { all: initial !important; display: contents !important; }
    :host([hidden]), [hidden] { display: none !important; }
    :where(.shell) { all: initial; display: contents; color-scheme: light dark; }
    :host([theme="light"]) :is(.shell, .hal) { color-scheme: light; }
    :host([theme="dark"]) :is(.shell, .hal) { color-scheme: dark; }
    .hal {
      position: relative; display: block; box-sizing: border-box; overflow: hidden; height: 100%; border-radius: 12px;
      border: 1px solid light-dark(#e2e3ea, #32343d); background: light-dark(#fff, #17181c); outline: 0;
    }
    .hal > .unloaded { margin: 40px 24px; color: CanvasText; font: 15px/1.5 system-ui, sans-serif; text-align: center; }
    :host([launcher]) .hal {
      position: fixed; z-index: 2147483000; inset-block-end: 88px; inset-inline-end: 20px; border-radius: 16px;
      width: min(400px, 100vw - 40px); height: min(680px, 100dvh - 108px); box-shadow: 0 12px 48px #0003;
    }
    .launcher, .launcher:hover {
      position: fixed; z-index: 2147483000; inset-block-end: 20px; inset-inline-end: 20px; display: grid;
      place-items: center; width: 56px; height: 56px; padding: 0; border: 0; border-radius: 50%; cursor: pointer;
      background: var(--hal-brand, #4f5bd5); color: var(--hal-on-brand, #fff); box-shadow: 0 4px 16px #0004;
    }
    .launcher:focus-visible { outline: 2px solid #fff; outline-offset: 0; box-shadow: 0 0 0 5px #1d1f27; }
    .launcher svg { width: 26px; height: 26px; fill: none; stroke: currentColor; stroke-width: 1.6; stroke-linejoin: round; stroke-linecap: round; }
    .launcher[aria-expanded="true"] .when-closed, .launcher[aria-expanded="false"] .when-open { display: none; }
    .launcher.unread::after { content: ""; position: absolute; inset: 0 0 auto auto; width: 12px; height: 12px; border: 2px solid #fff; border-radius: 50%; background: #d92d3a; }
    @media (max-width: 480px), (max-height: 480px) {
      :host([launcher]) .hal.ready { inset: 0; width: auto; height: auto; border: 0; border-radius: 0; }
      .hal.ready:not([hidden]) + .launcher { display: none; }
    }
    @media print { :host([launcher]) .shell { display: none; } }`;
  const MARKUP = `
    <div class="shell" hidden>
      <div class="hal" tabindex="-1" hidden></div>
      <button class="launcher" aria-expanded="false" hidden>
        <svg aria-hidden="true" viewBox="0 0 20 20">
          <path class="when-closed" d="M5 3.5h10a2 2 0 0 1 2 2v6.5a2 2 0 0 1-2 2H9.5L6 17v-3H5a2 2 0 0 1-2-2V5.5a2 2 0 0 1 2-2z"/>
          <path class="when-open" d="M5 8l5 5 5-5"/>
        </svg>
      </button>
    </div>`;

  /** @type {Promise<Look> | undefined} */
  let loadingLook;

  /** A failure is not remembered, so the next call asks again. */
  function loadLook() {
    const preferred = [document.documentElement.lang, ...navigator.languages].join();
    return (loadingLook ??= fetch(new URL(`api/look?${new URLSearchParams({ preferred })}`, base))
      .then((response) => (response.ok ? response.json() : Promise.reject(new Error(response.statusText))))
      .catch((cause) => {
        loadingLook = undefined;
        throw new Error(`${base} cannot be reached. Is ${location.origin} in transport.cors_origin?`, { cause });
      }));
  }

  /** Whether the panel is open lasts from page to page in this tab. @param {boolean} [isOpen] */
  function rememberedOpen(isOpen) {
    try {
      if (isOpen !== undefined) sessionStorage.setItem(OPEN_KEY, String(isOpen));
      return sessionStorage.getItem(OPEN_KEY) === "true";
    } catch {
      return false;
    }
  }

  class HalChat extends HTMLElement {
    static observedAttributes = ["token"];
    /** @type {Embedded["token"]} */
    #token = null;
    /** @type {Embedded | undefined} */
    #chat;
    /** @type {Promise<Embedded> | undefined} */
    #loading;
    /** @type {Set<(chat: Embedded) => void>} What the host page has registered before the chat has loaded. */
    #early = new Set();
    #failures = 0;
    /** @type {Look["strings"]} */
    #strings = {};
    #shell;
    #panel;
    #launcher;

    constructor() {
      super();
      const root = this.attachShadow({ mode: "open" });
      const sheet = new CSSStyleSheet();
      sheet.replaceSync(STYLES);
      root.adoptedStyleSheets = [sheet];
      root.innerHTML = MARKUP;
      const part = (/** @type {string} */ selector) => /** @type {HTMLElement} */ (root.querySelector(selector));
      this.#shell = part(".shell");
      this.#panel = part(".hal");
      this.#launcher = part(".launcher");
      this.#launcher.onclick = () => (this.#panel.hidden ? this.open() : this.close());
      this.#panel.addEventListener("keydown", ({ key, defaultPrevented, isComposing }) => {
        if (key === "Escape" && !defaultPrevented && !isComposing && !root.querySelector("dialog[open]")) this.close();
      });
      // The host page's shortcuts cannot tell that a key was typed in a field of a shadow root.
      for (const type of ["keydown", "keypress", "keyup"]) {
        root.addEventListener(type, (event) => root.contains(/** @type {Node} */ (event.target)) && event.stopPropagation());
      }
      // A token that was set before this script had loaded hides the setter.
      const { token } = this;
      if (Object.hasOwn(this, "token") && Reflect.deleteProperty(this, "token")) this.token = token;
    }

    get token() {
      return this.#token;
    }

    set token(token) {
      this.#token = token;
      if (this.#chat) this.#chat.token = token;
    }

    /** @param {string} _name @param {string | null} _before @param {string | null} token */
    attributeChangedCallback(_name, _before, token) {
      this.token = token;
    }

    async connectedCallback() {
      if (this.#chat) return this.#chat.start();
      const look = await loadLook();
      Object.assign(this.#shell, { hidden: false, lang: look.language, dir: look.direction });
      this.#shell.style.setProperty("--hal-brand", look.accent);
      this.#shell.style.setProperty("--hal-on-brand", look.onAccent);
      this.#strings = look.strings;
      this.#showLauncher();
      this.#launcher.hidden = !this.#isLauncher;
      Object.assign(this.#panel, { role: this.#isLauncher ? "dialog" : "region", ariaLabel: look.title });
      if (!this.#isLauncher || rememberedOpen()) await this.#show();
    }

    disconnectedCallback() {
      this.#chat?.stop();
    }

    async open() {
      (await this.#show()).focus();
    }

    close() {
      if (!this.#isLauncher) return;
      const hadFocus = this.#panel.matches(":focus-within");
      this.#setOpen(false);
      if (hadFocus) this.#launcher.focus();
    }

    /** Opens the chat, and sends a message as the user. @param {string} text */
    async send(text) {
      (await this.#show()).send(text);
    }

    /** @param {BrowserTool} tool */
    registerTool(tool) {
      return this.#register((chat) => chat.registerTool(tool));
    }

    /** @param {string} toolName @param {DrawCard} draw */
    registerCard(toolName, draw) {
      return this.#register((chat) => chat.registerCard(toolName, draw));
    }

    /** @param {(chat: Embedded) => () => void} register @returns {() => void} A function that undoes it. */
    #register(register) {
      if (this.#chat) return register(this.#chat);
      let undo = () => void this.#early.delete(later);
      const later = (/** @type {Embedded} */ chat) => void (undo = /** @type {() => undefined} */ (register(chat)));
      this.#early.add(later);
      return () => undo();
    }

    get #isLauncher() {
      return this.hasAttribute("launcher");
    }

    /** @param {boolean} isOpen */
    #setOpen(isOpen) {
      this.#panel.hidden = !isOpen;
      this.#showLauncher();
      if (this.#isLauncher) rememberedOpen(isOpen);
    }

    #showLauncher() {
      const isOpen = !this.#panel.hidden;
      this.#launcher.ariaExpanded = String(isOpen);
      this.#launcher.ariaLabel = this.#launcher.title = this.#strings[isOpen ? "close_chat" : "open_chat"] ?? "";
      this.#launcher.classList.remove("unread");
    }

    #show() {
      this.#setOpen(true);
      return (this.#loading ??= this.#load().catch((error) => {
        this.#loading = undefined;
        this.#failures++;
        throw error;
      }));
    }

    async #load() {
      const look = await loadLook();
      const note = Object.assign(document.createElement("p"), { className: "unloaded", textContent: look.strings.loading });
      this.#panel.replaceChildren(note);
      try {
        // A browser remembers that an import failed, so each further attempt needs an address of its own.
        /** @type {typeof import("./embedded.js")} */
        const module = await import(`${base}embedded.js${this.#failures ? `?attempt=${this.#failures}` : ""}`);
        this.#chat = await module.embed(this, this.#panel, look, {
          close: this.#isLauncher ? () => this.close() : undefined,
          onNews: () => this.#launcher.classList.toggle("unread", Boolean(this.#panel.hidden)),
        });
      } catch (error) {
        note.textContent = look.strings.not_loaded;
        throw error;
      }
      this.#chat.token = this.#token;
      for (const register of this.#early) {
        try {
          register(this.#chat);
        } catch (error) {
          reportError(error);
        }
      }
      if (this.isConnected) this.#chat.start();
      return this.#chat;
    }
  }

  customElements.define("hal-chat", HalChat);

  const launcher = new HalChat();
  for (const [name, value = ""] of Object.entries(script.dataset)) launcher.setAttribute(name, value);
  launcher.setAttribute("launcher", "");
  Object.assign(window, { halChat: launcher });
  const addLauncher = () => {
    if (script.dataset.launcher !== "false" && !document.querySelector("hal-chat")) document.body.append(launcher);
  };
  if (document.readyState === "loading") addEventListener("DOMContentLoaded", addLauncher);
  else addLauncher();
})();
