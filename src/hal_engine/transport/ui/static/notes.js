/** Loads the plugins' view modules, and has them draw the notes of each turn. */

/** @import { t } from "./look.js" */
/** @import { Panel } from "./panels.js" */
import { setChildren } from "./dom.js";
import { addStyles } from "./styles.js";

/**
 * @typedef {"underMessage" | "underAnswer"} Place
 * @typedef {Record<string, unknown>} Data
 * @typedef {{place: Place, name: string, draw: (element: HTMLElement, data: Data, turn: Turn) => unknown}} NoteView
 *
 * @typedef {object} Turn What the built-in views use besides a note's data, since a view imports nothing.
 * @property {number} index That of the turn's user entry.
 * @property {typeof t} text
 * @property {((path: string) => Promise<Response>) | undefined} request Gets a path under the chat's, for its owner.
 */

/** @type {Place[]} */
const PLACES = ["underMessage", "underAnswer"];

export class PluginViews {
  /** @type {NoteView[]} The views that have loaded, in the order of the plugins. */
  all = [];
  /** @type {Panel[]} */
  panels = [];
  /** @type {Map<string, {views: NoteView[], panel?: Panel, failures: number, isRequested: boolean}>} By the module's file name. */
  #modules = new Map();
  #root;

  /** @param {Node} root The document or the shadow root that gets the views' styles. */
  constructor(root) {
    this.#root = root;
  }

  /**
   * Loads each module that is still missing, apart from the others, so that a slow or broken one delays nothing.
   * @param {string[]} files Modules and style sheets under `plugins/`.
   * @param {() => void} onLoad Runs after each module has loaded.
   */
  load(files, onLoad) {
    for (const file of files.filter((name) => name.endsWith(".js"))) {
      const styles = file.replace(/js$/, "css");
      this.#load(file, files.includes(styles) ? styles : null).then(onLoad);
    }
  }

  /** @param {string} file @param {string | null} styles */
  async #load(file, styles) {
    const module = this.#modules.get(file) ?? { views: [], failures: 0, isRequested: false };
    if (module.isRequested) return;
    module.isRequested = true;
    this.#modules.set(file, module);
    // A browser remembers that an import failed, so each further attempt needs an address of its own.
    const query = module.failures ? `?attempt=${module.failures + 1}` : "";
    try {
      // No note is shown before its styles apply.
      const styled = styles && addStyles(this.#root, new URL(`plugins/${styles}`, import.meta.url));
      const [exported] = await Promise.all([import(`./plugins/${file}${query}`), styled]);
      module.panel = exported.panel;
      module.views = PLACES.flatMap((place) =>
        Object.entries(exported[place] ?? {}).map(([name, draw]) => ({ place, name, draw })),
      );
      this.all = [...this.#modules.values()].flatMap(({ views }) => views);
      this.panels = [...this.#modules.values()].flatMap(({ panel }) => panel ?? []);
    } catch (error) {
      console.error(`The view ${file} could not be loaded.`, error);
      module.failures++;
      module.isRequested = false;
    }
  }
}

/** The elements in which views draw one turn's notes. Each lasts as long as the turn is on the page. */
export class TurnNotes {
  /** @type {Map<NoteView, {element: HTMLElement, data?: Data, json?: string}>} */
  #drawn = new Map();
  #turn;

  /** @param {Turn} turn */
  constructor(turn) {
    this.#turn = turn;
  }

  /**
   * Fills `container` with an element for each view of `place` that has a note, and draws those that have changed.
   * @param {HTMLElement} container @param {Place} place @param {NoteView[]} views @param {Record<string, Data>} notes
   */
  show(container, place, views, notes) {
    const shown = views.filter((view) => view.place === place && Object.hasOwn(notes, view.name));
    setChildren(container, shown.map((view) => this.#drawing(view).element));
    for (const view of shown) this.#draw(view, notes[view.name]);
  }

  /** @param {NoteView} view */
  #drawing(view) {
    let drawing = this.#drawn.get(view);
    if (!drawing) {
      drawing = { element: Object.assign(document.createElement("div"), { className: "note-view" }) };
      drawing.element.dataset.note = view.name;
      this.#drawn.set(view, drawing);
    }
    return drawing;
  }

  /** @param {NoteView} view @param {Data} data */
  async #draw(view, data) {
    const drawing = this.#drawing(view);
    if (drawing.data === data) return;
    drawing.data = data;
    // A note that is written again, or sent again after a rejoin, is a new object with the same content.
    const json = JSON.stringify(data);
    if (drawing.json === json) return;
    drawing.json = json;
    try {
      await view.draw(drawing.element, JSON.parse(json), this.#turn); // The view gets a copy, which it may change.
    } catch (error) {
      console.error(`A view of the note ${view.name} failed.`, error);
    }
  }
}
