/** Lists the documents that a turn drew on, under its answer on the chat page. Each opens to show its passages. */

/** @import { Turn } from "../../../transport/ui/static/notes.js" */

/** @typedef {{source: string, heading: string}} Place */

const FILE_ICON = '<svg aria-hidden="true" viewBox="0 0 20 20"><path d="M5 3h6l4 4v10H5zM11 3v4h4"/></svg>';

export const underAnswer = { sources: drawSources };

/**
 * Another plugin may write a note of this name, so data of any other shape draws nothing.
 * @param {HTMLElement} element @param {Record<string, unknown>} data @param {Turn} turn
 */
function drawSources(element, { sources: listed }, turn) {
  const places = (Array.isArray(listed) ? listed : [])
    .filter((each) => typeof each?.source === "string")
    .map(({ source, heading }) => ({ source, heading: typeof heading === "string" ? heading : "" }));
  if (!places.length) return element.replaceChildren();

  // The frame outlasts each update, so a list that the reader has folded stays folded and keeps the focus.
  if (!element.firstChild) {
    element.innerHTML = '<details class="sources note" open><summary></summary><ul></ul></details>';
  }
  const count = places.length;
  element.querySelector("summary")?.replaceChildren(turn.text(count === 1 ? "one_source" : "sources", { count }));
  element.querySelector("ul")?.replaceChildren(...places.map((place) => sourceItem(place, turn)));
}

/** @param {Place} place @param {Turn} turn */
function sourceItem(place, turn) {
  const [, number] = place.heading.match(/^Page (\d+)$/) ?? [];
  const heading = number ? turn.text("page_number", { number }) : place.heading;
  // Right-to-left text in a `bdi` cannot reorder its neighbours.
  const label = document.createElement("span");
  label.append(create("bdi", "name", place.source), " ", create("bdi", "heading", heading));
  const row = Object.assign(create(turn.request ? "summary" : "div", "source"), { innerHTML: FILE_ICON });
  row.append(label);
  const item = document.createElement("li");
  item.append(turn.request ? withPassages(row, place, turn) : row);
  return item;
}

/** @param {HTMLElement} summary @param {Place} place @param {Turn} turn */
function withPassages(summary, place, turn) {
  const [details, body] = [document.createElement("details"), create("div", "passages")];
  details.append(summary, body);
  details.ontoggle = async () => {
    if (!details.open || body.querySelector("blockquote")) return;
    body.replaceChildren(turn.text("loading"));
    const texts = await passagesAt(place, turn).catch(() => []);
    const quotes = texts.map((text) => Object.assign(create("blockquote", "", text), { dir: "auto" }));
    body.replaceChildren(...(quotes.length ? quotes : [turn.text("no_passage")]));
  };
  return details;
}

/** @param {Place} place @param {Turn} turn */
async function passagesAt({ source, heading }, { request, index }) {
  /** @type {{passages: (Place & {text: string})[]}} */
  const { passages } = await (await request?.(`passages/${index}`))?.json();
  return passages.filter((each) => each.source === source && each.heading === heading).map(({ text }) => text);
}

/** @param {string} tag @param {string} className */
function create(tag, className, textContent = "") {
  return Object.assign(document.createElement(tag), { className, textContent });
}
