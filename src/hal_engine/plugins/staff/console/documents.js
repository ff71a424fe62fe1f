/** The documents that were added at run time for the tenant: upload, list, remove, and try a search. */

/** @import { Api } from "./api.js" */
/** @import { Place } from "./place.js" */
/** @import { Me, Passage, StoredDocument } from "./types.js" */
import { announce, find, findAs, setChildren, setText } from "../dom.js";
import { explain, report } from "../notice.js";
import { create, dotted, fill, icon, isolated, Kept } from "./elements.js";
import { counted, relative } from "./format.js";
import { Loader } from "./loader.js";
import { linkTo } from "./place.js";
import { passageView } from "./why.js";

export class Documents {
  element = find(document, "#documents");
  #library = new Loader(find(document, "#library .state"));
  #trial = new Loader(find(document, "#trial .state"));
  #question = findAs(document, "#trial input", HTMLInputElement);
  /** @type {Kept<HTMLElement>} */
  #rows = new Kept();
  /** @type {Set<string>} */
  #names = new Set();
  #isOn;
  #api;

  /** @param {Api} api @param {Me} me */
  constructor(api, { hasDocuments }) {
    this.#api = api;
    this.#isOn = hasDocuments;
    find(document, "#no-documents").hidden = hasDocuments;
    find(document, "#upload").hidden = find(this.element, ".halves").hidden = !hasDocuments;
    for (const selector of ["#names", "#uploads"]) find(document, selector).replaceChildren();

    const picker = findAs(document, "#files", HTMLInputElement);
    find(document, "#upload").onclick = () => picker.click();
    picker.onchange = () => {
      this.#upload([...(picker.files ?? [])]);
      picker.value = "";
    };
    this.element.ondragover = this.element.ondrop = (event) => {
      if (!hasDocuments || !event.dataTransfer?.types.includes("Files")) return;
      event.preventDefault();
      if (event.type === "drop") this.#upload([...event.dataTransfer.files]);
    };
    find(document, "#trial form").onsubmit = (event) => {
      event.preventDefault();
      const q = this.#question.value.trim();
      history.replaceState(null, "", linkTo({ view: "documents", q }));
      this.#search(q);
    };
  }

  /** @param {Place | null} place Null while another view is showing. */
  show(place) {
    this.element.hidden = !place;
    if (!place || !this.#isOn) return [this.#library, this.#trial].forEach((loader) => loader.stop());
    this.#library.start((signal) => this.#list(signal));
    this.#search((this.#question.value = place.q ?? ""));
  }

  refresh() {
    this.#library.refresh();
    this.#trial.refresh();
  }

  /** @param {AbortSignal} signal */
  async #list(signal) {
    /** @type {{documents: StoredDocument[]}} */
    const { documents } = await this.#api.get("documents", {}, signal);
    this.#names = new Set(documents.map(({ name }) => name));
    this.#rows.begin();
    const rows = documents.map((each) => this.#rows.get(`${each.addedAt} ${each.name}`, () => this.#row(each)));
    setChildren(find(document, "#names"), rows);
    if (!documents.length) return "Nothing has been uploaded yet.";
  }

  /** @param {StoredDocument} document */
  #row({ name, size, addedAt }) {
    const remove = create("button", { className: "icon", ariaLabel: `Remove ${name}`, title: "Remove" }, icon("bin"));
    remove.onclick = () => this.#remove(name).catch(report);
    const facts = create("span", "note", ...dotted(bytes(size), relative(addedAt)));
    return create("li", "", icon("file"), create("span", "document", isolated(name, "name"), facts), remove);
  }

  /** @param {string} q */
  #search(q) {
    const results = find(document, "#passages");
    results.replaceChildren();
    if (!q) return this.#trial.stop();
    this.#trial.start(async (signal) => {
      /** @type {{passages: Passage[]}} */
      const { passages } = await this.#api.get("documents-search", { q }, signal);
      fill(results, ...passages.map(passageView));
      return passages.length ? counted(passages.length, "passage") : "No passage matches this question.";
    });
  }

  /** One file at a time, and one that is refused stops no other. @param {File[]} files */
  async #upload(files) {
    const known = files.filter(({ name }) => this.#names.has(name)).map(({ name }) => `“${name}”`);
    if (known.length && !(await confirm("Replace", `The new version takes the place of ${known.join(", ")}.`))) return;
    const uploads = find(document, "#uploads");
    for (const refused of uploads.querySelectorAll(".problem")) refused.remove();
    const lines = files.map(({ name }) => uploads.appendChild(create("li", "note", "Adding ", isolated(name), "…")));
    for (const [index, file] of files.entries()) {
      try {
        await this.#api.request(pathOf(file.name), { method: "PUT", body: file });
        lines[index].remove();
        announce(`${file.name} was added.`);
        this.refresh();
      } catch (error) {
        lines[index].className = "problem";
        fill(lines[index], isolated(file.name), ` was not added. ${explain(error)}`);
      }
    }
  }

  /** @param {string} name */
  async #remove(name) {
    if (!(await confirm("Remove", `The assistant will no longer answer from “${name}”.`))) return;
    await this.#api.request(pathOf(name), { method: "DELETE" }).finally(() => this.refresh());
    announce(`${name} was removed.`);
    find(this.element, "h1").focus();
  }
}

/** @param {string} name */
function pathOf(name) {
  return `documents/${encodeURIComponent(name)}`;
}

/** @param {number} size */
function bytes(size) {
  if (size < 1000) return counted(size, "byte");
  return size < 999_500 ? `${Math.round(size / 1000)} KB` : `${(size / 1e6).toFixed(1)} MB`;
}

/** @param {string} verb @param {string} consequence @returns {Promise<boolean>} */
function confirm(verb, consequence) {
  const dialog = findAs(document, "#confirm", HTMLDialogElement);
  setText(find(dialog, "h2"), `${verb} this document?`);
  setText(find(dialog, "p"), consequence);
  setText(find(dialog, ".danger"), verb);
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue !== "")));
}
