/** Lists that plugins offer under the chats, such as the user's schedules. Each opens in a dialog. */

/** @import { HalClient } from "./hal-client.js" */
/** @import { PluginViews } from "./notes.js" */
import { clone, find, setChildren, setText } from "./dom.js";
import { t } from "./look.js";
import { explain } from "./notice.js";
import { when } from "./time.js";

/**
 * @typedef {object} Page What a panel may use, since a view imports nothing.
 * @property {typeof t} text
 * @property {(iso: string) => string} when
 * @property {HalClient["request"]} request
 *
 * @typedef {{label: string, run: () => Promise<unknown>, needsConfirming?: boolean, done?: string}} Action
 * @typedef {{title: string, detail?: string, note?: string, actions: Action[]}} Item
 *
 * @typedef {object} Panel
 * @property {(page: Page) => string} title
 * @property {(page: Page) => Promise<{items: Item[], empty: string, actions?: Action[]}>} load
 * @property {(page: Page, chats: string[]) => Promise<string>} [eraseWarning] What to say before these are deleted.
 */

export class Panels {
  #root;
  #views;
  #onClose;
  /** @type {Page} */
  #page;
  /** @type {Map<Panel, HTMLElement>} */
  #buttons = new Map();

  /** @param {HTMLElement} root @param {HalClient} client @param {PluginViews} views @param {() => void} onClose */
  constructor(root, client, views, onClose) {
    this.#root = root;
    this.#views = views;
    this.#onClose = onClose;
    this.#page = { text: t, when, request: (path, init) => client.request(path, init) };
  }

  /** Adds a button for each panel that has loaded. */
  show() {
    const buttons = this.#views.panels.map((panel) => {
      const button = this.#buttons.get(panel) ?? clone("button", { button: panel.title(this.#page) });
      this.#buttons.set(panel, button);
      return Object.assign(button, { className: "quiet", dir: "", onclick: () => this.#open(panel) });
    });
    setChildren(find(this.#root, "#panels"), buttons);
  }

  /** @param {string[]} chats */
  async eraseWarning(chats) {
    const asked = this.#views.panels.map((panel) => panel.eraseWarning?.(this.#page, chats).catch(() => ""));
    return (await Promise.all(asked)).filter(Boolean).join("\n");
  }

  /** @param {Panel} panel */
  #open(panel) {
    const title = panel.title(this.#page);
    const dialog = /** @type {HTMLDialogElement} */ (clone("panel", { h2: title, ".body": t("loading") }));
    dialog.ariaLabel = title;
    dialog.onclose = () => {
      dialog.remove();
      this.#onClose();
    };
    this.#root.appendChild(dialog).showModal();
    this.#fill(dialog, panel);
  }

  /** Runs the action, if there is one, and shows the list as it is then. @param {HTMLElement} dialog @param {Panel} panel @param {Action} [action] */
  async #fill(dialog, panel, action) {
    const [body, problem, result] = [".body", ".problem", ".result"].map((selector) => find(dialog, selector));
    const focused = [...body.querySelectorAll("button")].findIndex((button) => button.matches(":focus"));
    const fail = (/** @type {unknown} */ error) => setText(problem, explain(error));
    setText(problem, "");
    setText(result, "");
    await action?.run().then(() => setText(result, action.done ?? ""), fail);
    const loaded = await panel.load(this.#page).catch(fail);
    if (!loaded) return;

    /** @param {Action} each */
    const button = (each) => actionButton(each, () => this.#fill(dialog, panel, each));
    const list = document.createElement("ul");
    for (const { title, detail = "", note = "", actions } of loaded.items) {
      const item = list.appendChild(clone("item", { ".title": title, ".detail": detail, ".detail + .note": note }));
      find(item, ".buttons").append(...actions.map(button));
    }
    body.replaceChildren(...(loaded.items.length ? [list, ...(loaded.actions ?? []).map(button)] : [loaded.empty]));
    if (focused >= 0) (body.querySelectorAll("button")[focused] ?? find(dialog, "button")).focus();
  }
}

/** @param {Action} action @param {() => void} run */
function actionButton({ label, needsConfirming }, run) {
  const button = clone("button", { button: label });
  button.onclick = ({ detail: clicks }) => {
    if (clicks > 1) return;
    if (needsConfirming && button.textContent === label) setText(button, t("confirm"));
    else run();
  };
  button.onblur = () => setText(button, label);
  return button;
}
