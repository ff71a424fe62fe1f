/** Lists the documents that a turn drew on, under its answer on the chat page. */

const FILE_ICON = '<svg aria-hidden="true" viewBox="0 0 20 20"><path d="M5 3h6l4 4v10H5zM11 3v4h4"/></svg>';

export const underAnswer = { sources: drawSources };

/**
 * Another plugin may write a note of this name, so data of any other shape draws nothing.
 * @param {HTMLElement} element @param {Record<string, unknown>} data
 */
function drawSources(element, { sources: listed }) {
  const sources = Array.isArray(listed) ? listed.filter((each) => typeof each?.source === "string") : [];
  if (!sources.length) return element.replaceChildren();

  // The frame outlasts each update, so a list that the reader has folded stays folded and keeps the focus.
  if (!element.firstChild) {
    element.innerHTML = '<details class="sources note" open><summary></summary><ul></ul></details>';
  }
  element.querySelector("summary")?.replaceChildren(sources.length === 1 ? "1 source" : `${sources.length} sources`);
  element.querySelector("ul")?.replaceChildren(...sources.map(sourceItem));
}

/** @param {{source: string, heading?: unknown}} place */
function sourceItem({ source, heading }) {
  const label = document.createElement("span");
  label.append(isolated("name", source), " ", isolated("heading", typeof heading === "string" ? heading : ""));
  const item = document.createElement("li");
  item.innerHTML = FILE_ICON;
  item.append(label);
  return item;
}

/** Right-to-left text in a `bdi` cannot reorder its neighbours. @param {string} className @param {string} textContent */
function isolated(className, textContent) {
  return Object.assign(document.createElement("bdi"), { className, textContent });
}
