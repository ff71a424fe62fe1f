/** The list beside the open chat: the whole inbox, one of its queues, or the results of a search. */

/** @import { Api } from "./api.js" */
/** @import { Place, View } from "./place.js" */
/** @import { Approval, ChatSummary, Counts, Me } from "./types.js" */
import { find, findAs, setChildren, setText } from "../dom.js";
import { approvalCard, withSteadyCards } from "./approval.js";
import { create, fill, isolated, Kept } from "./elements.js";
import { relative } from "./format.js";
import { Loader } from "./loader.js";
import { currentPlace, FILTERS, linkTo, linkToChat, QUEUES, VIEWS } from "./place.js";

const PAGE = 50;
/** How many of each queue the whole inbox shows. */
const FIRST_FEW = 5;
const MAX_LIMIT = 200;
const TYPING_MS = 300;
/** The whole inbox takes up to six requests, and this pause keeps a busy one within the user's rate limit. */
const PAUSE_MS = 1_500;

/** @type {Partial<Record<View, string>>} */
const WHEN_EMPTY = {
  inbox: "All clear. Approvals, requests for a human, failures and bad ratings appear here as they happen.",
  approvals: "No call waits for approval.",
  needs_human: "Nobody is waiting for a human.",
  with_staff: "No member of staff holds a chat.",
  failed: "No failure is left to look at.",
  rated_down: "No bad rating is left to look at.",
  search: "There are no chats yet.",
};

/** @typedef {{view: View, items: (Approval | ChatSummary)[], hasMore: boolean}} Group */

export class List {
  element = find(document, "#list");
  #groups = find(document, "#groups");
  #filters = findAs(document, "#filters", HTMLFormElement);
  #loader = new Loader(find(this.element, ".state"), PAUSE_MS);
  /** @type {Kept<{element: HTMLElement, update: (item: any) => void}>} */
  #rows = new Kept();
  /** @type {Kept<HTMLElement>} The groups' sections, headings and links. */
  #frames = new Kept();
  /** The address of what is listed, without the open chat. */
  #listed = "";
  #pages = 1;
  #api;
  #me;

  /** @param {Api} api @param {Me} me @param {() => void} onNavigate Runs when the filters have changed the address. */
  constructor(api, me, onNavigate) {
    this.#api = api;
    this.#me = me;
    const agents = findAs(this.#filters, "select", HTMLSelectElement);
    agents.replaceChildren(new Option("Any", ""), ...me.agents.map((name) => new Option(name, name)));

    let typing = 0;
    const search = () => {
      clearTimeout(typing);
      const place = currentPlace();
      if (place.view !== "search") return;
      const fields = FILTERS.map((name) => [name, this.#field(name).value.trim()]);
      history.replaceState(null, "", linkTo({ ...place, ...Object.fromEntries(fields) }));
      onNavigate();
    };
    this.#filters.oninput = () => {
      clearTimeout(typing);
      typing = setTimeout(search, TYPING_MS);
    };
    this.#filters.onsubmit = (event) => {
      event.preventDefault();
      search();
      this.refresh();
    };
    this.element.onkeydown = (event) => this.#step(event);
  }

  /** @param {Place | null} place Null while another view is showing. */
  show(place) {
    this.element.hidden = !place;
    const listed = place ? linkTo({ ...place, chat: "" }) : "";
    if (listed === this.#listed) return this.#markOpen();
    // While someone types a search, the old results stay until the new ones have come.
    if (place?.view !== "search" || this.#filters.hidden) this.#groups.replaceChildren();
    this.#listed = listed;
    this.#filters.hidden = place?.view !== "search";
    if (!place) return this.#loader.stop();
    setText(find(this.element, "h1"), VIEWS[place.view].title);
    for (const name of FILTERS) {
      const field = this.#field(name);
      if (field.value.trim() !== (place[name] ?? "")) field.value = place[name] ?? "";
    }
    this.#pages = 1;
    this.#loader.start((signal) => this.#load(place, signal));
  }

  refresh() {
    this.#loader.refresh();
  }

  /** Put the focus on a chat's row, or else on the heading. @param {string} [chat] */
  focus(chat) {
    (this.#links().find((link) => link.dataset.chat === chat) ?? find(this.element, "h1")).focus();
  }

  /** @param {Place} place @param {AbortSignal} signal */
  async #load(place, signal) {
    /** @type {Group[]} */
    let groups;
    /** @type {Counts | undefined} */
    let counts;
    if (place.view === "inbox") {
      counts = await this.#api.get("counts", {}, signal);
      const filled = QUEUES.filter((view) => counts?.[view]);
      groups = await Promise.all(filled.map((view) => this.#fetch({ view }, FIRST_FEW, signal)));
    } else {
      groups = [await this.#fetch(place, PAGE, signal)];
    }
    signal.throwIfAborted();
    groups = groups.filter(({ items, hasMore }) => items.length || hasMore);
    this.#draw(groups, counts);
    if (groups.length) return;
    return FILTERS.some((name) => place[name]) ? "No chat matches this search." : WHEN_EMPTY[place.view];
  }

  /** @param {Place} place @param {number} pageSize @param {AbortSignal} signal @returns {Promise<Group>} */
  async #fetch({ view, q, user, agent, from, to }, pageSize, signal) {
    const query = view === "search" ? { q, user, agent, from: midnight(from, 0), to: midnight(to, 1) } : { status: view };
    const items = [];
    let before = null;
    const wanted = pageSize * this.#pages;
    // Under `staff.access` a page may be short, so there can be as many requests as pages.
    for (let page = 0; page < this.#pages && items.length < wanted && (before || !page); page++) {
      const limit = Math.min(wanted - items.length, MAX_LIMIT);
      /** @type {{approvals?: Approval[], conversations: ChatSummary[], next: string | null}} */
      const found = await (view === "approvals"
        ? this.#api.get("approvals", { limit, before }, signal)
        : this.#api.get("chats", { ...query, limit, before }, signal));
      items.push(...(found.approvals ?? found.conversations));
      before = found.next;
    }
    return { view, items, hasMore: Boolean(before) };
  }

  /** @param {Group[]} groups @param {Counts} [counts] Given for the whole inbox, whose groups have headings. */
  #draw(groups, counts) {
    const hadFocus = this.#groups.contains(document.activeElement);
    this.#rows.begin();
    this.#frames.begin();
    withSteadyCards(this.#groups, () => setChildren(this.#groups, groups.map((group) => this.#section(group, counts))));
    this.#markOpen();
    if (hadFocus && !this.#groups.contains(document.activeElement)) this.focus();
  }

  /** @param {Group} group @param {Counts} [counts] */
  #section({ view, items, hasMore }, counts) {
    const { title } = VIEWS[view];
    const rows = items.map((item) => {
      const row =
        "toolCallId" in item
          ? this.#rows.get(item.toolCallId, () => approvalCard(this.#api, this.#me, item, () => this.refresh()))
          : this.#rows.get(`${view} ${item.sessionId}`, () => chatRow(view));
      row.update(item);
      return row.element;
    });
    if (counts) {
      const heading = this.#frames.get(`${view} heading`, () => create("h2", ""));
      fill(heading, title, " ", create("span", "count", counts[/** @type {keyof Counts} */ (view)].toLocaleString()));
      rows.unshift(heading);
    }
    if (hasMore && counts) {
      rows.push(this.#frames.get(`${view} all`, () => create("a", { className: "more", href: linkTo({ view }) }, "Show all")));
    } else if (hasMore) {
      const onclick = () => {
        this.#pages += 1;
        this.refresh();
      };
      rows.push(this.#frames.get(`${view} more`, () => create("button", { className: "more", onclick }, "Show more")));
    }
    const section = this.#frames.get(view, () => create("div", { role: "group", ariaLabel: title }));
    setChildren(section, rows);
    return section;
  }

  #markOpen() {
    const { chat } = currentPlace();
    for (const link of this.#links()) link.ariaCurrent = link.dataset.chat === chat ? "true" : null;
  }

  /** The arrow keys move from row to row, and down from the heading or the search box. @param {KeyboardEvent} event */
  #step(event) {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!step || !(event.target instanceof Element) || !event.target.matches("a.row, h1, [name=q]")) return;
    event.preventDefault();
    const links = this.#links();
    links[links.findIndex((link) => link === event.target) + step]?.focus();
  }

  #links() {
    return [.../** @type {NodeListOf<HTMLAnchorElement>} */ (this.#groups.querySelectorAll("a.row"))];
  }

  /** @param {string} name */
  #field(name) {
    return /** @type {HTMLInputElement | HTMLSelectElement} */ (find(this.#filters, `[name="${name}"]`));
  }
}

/** @param {View} view The list that the row is in, whose own status it need not repeat. */
function chatRow(view) {
  const element = create("a", "row");
  /** @param {ChatSummary} chat */
  function update(chat) {
    const { sessionId, title, preview, updatedAt, user, agent, statuses, heldBy } = chat;
    const [heading, detail] = [title || preview || "Untitled chat", detailOf(chat, view)];
    const { q = "" } = currentPlace();
    const tags = QUEUES.filter((queue) => statuses.includes(queue) && (queue !== view || queue === "with_staff")).map((queue) =>
      isolated(queue === "with_staff" && heldBy ? `With ${heldBy}` : VIEWS[queue].title, `tag ${queue}`),
    );
    if (agent !== "default") tags.push(isolated(agent, "tag"));
    element.href = linkToChat(sessionId);
    element.dataset.chat = sessionId;
    fill(
      element,
      isolated(user.id, "who"),
      relative(updatedAt),
      create("bdi", "title", ...marked(heading, q)),
      detail && detail !== heading && create("bdi", "detail", ...marked(detail, q)),
      tags.length > 0 && create("span", "tags", ...tags),
    );
  }
  return { element, update };
}

/** Why a chat is in a list. @param {ChatSummary} chat @param {View} view */
function detailOf({ snippet, statuses, handoffReason, failure, comment }, view) {
  if (view === "failed") return failure;
  if (view === "rated_down") return comment && `“${comment}”`;
  // An answer is Markdown, whose marks for bold text and for a table's rule are only noise in a snippet.
  const plain = snippet?.replace(/\*\*(?=\S)(.+?)\*\*/g, "$1").replace(/\| (\| ?:?-{3,}:? ?)+\| /g, "");
  return plain || (statuses.includes("needs_human") && handoffReason);
}

/** The text, with a `mark` around each word of a search. @param {string} text @param {string} query */
function marked(text, query) {
  const words = query.match(/[\p{L}\p{N}]{2,}/gu);
  if (!words) return [text];
  const pieces = text.split(new RegExp(`(${words.sort((a, b) => b.length - a.length).join("|")})`, "iu"));
  return pieces.map((piece, index) => (index % 2 ? create("mark", "", piece) : piece));
}

/** The start of a day in the browser's time zone. @param {string | undefined} date @param {number} daysLater */
function midnight(date, daysLater) {
  const time = new Date(`${date}T00:00`);
  time.setDate(time.getDate() + daysLater);
  return time.toJSON(); // Null for no date, or one that is not valid.
}
