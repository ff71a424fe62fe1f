/** Signs in, and joins the console's views to the address and to the inbox's event stream. */

/** @import { View } from "./place.js" */
/** @import { Counts, Me } from "./types.js" */
import { onTokenChange, storedToken, storeToken, takeToken } from "../address.js";
import { announce, find, findAs, setText } from "../dom.js";
import { loadLook } from "../look.js";
import { addSharedMarkup } from "../markup.js";
import { dismiss } from "../notice.js";
import { addSignInForm, tokenIn } from "../sign-in.js";
import { Api, codeOf } from "./api.js";
import { ChatView } from "./chat.js";
import { Documents } from "./documents.js";
import { forgetDrafts } from "./drafts.js";
import { create, icon } from "./elements.js";
import { compact } from "./format.js";
import { List } from "./list.js";
import { Loader } from "./loader.js";
import { Overview } from "./overview.js";
import { currentPlace, linkTo, linkToChat, QUEUES, VIEWS } from "./place.js";

/** How often views are read again besides, for what no event announces, and how often a hidden tab asks for counts. */
const REFRESH_MS = 30_000;

await loadLook({ plain: "true" });
addSharedMarkup(document.body);
addSignInForm(find(document, "#signed-out"));
const signInForm = find(document, "#sign-in");
const tokenField = findAs(document, "#token", HTMLInputElement);
const sidebar = find(document, "#sidebar");
const starter = new Loader(find(document, "#starting"));
/** @type {Console | undefined} */
let running;

class Console {
  /** It aborts when the console closes, which ends its stream, its timer and its listeners. */
  #life = new AbortController();
  /** @type {Counts | undefined} */
  #counts;
  /** @type {View | undefined} */
  #view;
  #links = new Map(Object.keys(VIEWS).map((view) => [view, viewLink(/** @type {View} */ (view))]));
  #list;
  #chat;
  #overview;
  #documents;

  /** @param {Api} api @param {Me} me @param {string[]} views The plugins' view files. */
  constructor(api, me, views) {
    const { signal } = this.#life;
    this.#list = new List(api, me, () => this.#show());
    this.#chat = new ChatView(api, me);
    this.#overview = new Overview(api);
    this.#documents = new Documents(api, me);
    this.#chat.loadViews(views);
    find(document, "#views").replaceChildren(...[...this.#links.values()].map((link) => create("li", "", link)));
    setText(find(document, "#me"), me.tenant ? `${me.name} · ${me.tenant}` : me.name);
    find(document, "#app").hidden = false;

    addEventListener("hashchange", () => this.#show(), { signal });
    document.addEventListener("keydown", (event) => this.#shortcut(event), { signal });
    api.follow("events", signal, (events) => this.#receive(events), showLink);
    const timer = setInterval(() => {
      if (document.hidden) api.get("counts").then((counts) => this.#count(counts), () => {});
      else [this.#list, this.#chat, this.#overview, this.#documents].forEach((part) => part.refresh());
    }, REFRESH_MS);
    signal.addEventListener("abort", () => clearInterval(timer));
    this.#show();
  }

  close() {
    this.#life.abort();
    this.#chat.show(undefined);
    for (const part of [this.#list, this.#overview, this.#documents]) part.show(null);
    find(document, "#app").hidden = true;
  }

  /** Show the place that the address names, and put the focus where the change was. */
  #show() {
    const place = currentPlace();
    const page = place.view === "overview" ? this.#overview : place.view === "documents" ? this.#documents : this.#list;
    const [chatBefore, viewBefore] = [this.#chat.id, this.#view];
    this.#view = place.view;
    dismiss();
    for (const part of [this.#list, this.#overview, this.#documents]) part.show(part === page ? place : null);
    this.#chat.show(page === this.#list ? place.chat : undefined);
    find(document, "#no-chat").hidden = page !== this.#list || Boolean(this.#chat.id);
    for (const [view, link] of this.#links) link.ariaCurrent = view === place.view ? "page" : null;
    this.#showTitle();

    if (this.#chat.id) {
      if (this.#chat.id !== chatBefore) this.#chat.focus();
    } else if (place.view !== viewBefore) {
      find(page.element, place.view === "search" ? "[name=q]" : "h1").focus();
    } else if (chatBefore) {
      this.#list.focus(chatBefore);
    }
  }

  /** @param {{type: string, counts: Counts}[]} events */
  #receive(events) {
    const latest = events.findLast(({ type }) => type === "inbox");
    if (!latest) return;
    this.#chat.refreshSoon(); // A rating or a colleague's reading sends the open chat no frame.
    this.#count(latest.counts);
    this.#list.refresh();
  }

  /** @param {Counts} counts */
  #count(counts) {
    if (this.#counts && waiting(counts) > waiting(this.#counts)) announce(`${waiting(counts)} waiting in the inbox.`);
    this.#counts = counts;
    for (const queue of QUEUES) {
      const link = this.#links.get(queue);
      if (link) setText(find(link, ".count"), counts[queue] ? compact(counts[queue]) : "");
    }
    this.#showTitle();
  }

  #showTitle() {
    const number = this.#counts ? waiting(this.#counts) : 0;
    document.title = `${number ? `(${number}) ` : ""}${VIEWS[currentPlace().view].title} · Staff console`;
    find(document, "#app").classList.toggle("has-waiting", number > 0);
  }

  /** @param {KeyboardEvent} event */
  #shortcut(event) {
    const { target } = event;
    const isTyping = target instanceof Element && target.matches("input, textarea, select");
    if (event.isComposing || event.ctrlKey || event.metaKey || document.querySelector(":popover-open, dialog[open]")) return;
    if (event.key === "Escape" && this.#chat.id) {
      if (!isTyping) location.hash = linkToChat("");
      else if (this.#chat.element.contains(target)) this.#chat.focus();
    } else if (event.key === "/" && !isTyping) {
      event.preventDefault();
      history.pushState(null, "", this.#view === "search" ? linkToChat("") : linkTo({ view: "search" }));
      this.#show();
      find(document, "#filters [name=q]").focus();
    }
  }
}

/** How many customers wait for a member of staff. @param {Counts} counts */
function waiting(counts) {
  return counts.approvals + counts.needs_human;
}

/** @param {View} view */
function viewLink(view) {
  const { title, icon: name } = VIEWS[view];
  return create("a", { href: linkTo({ view }), className: view }, icon(name), title, " ", create("span", "count"));
}

/** @param {unknown} problem Why the inbox's stream is down, or null if it is up. */
function showLink(problem) {
  if (codeOf(problem) === "FORBIDDEN") return askForToken("This account is no longer one of staff.");
  const connection = find(document, "#connection");
  setText(connection, problem ? "Reconnecting…" : "Live");
  connection.classList.toggle("live", !problem);
  find(document, "#offline").hidden = !problem;
}

/** @param {string | null} token Without one, a cookie may sign in. */
function signIn(token) {
  running?.close();
  running = undefined;
  const api = new Api(token, () => askForToken(token ? "That token was not accepted. It may have expired." : ""));
  starter.start(async (signal) => {
    try {
      const me = await api.get("me", {}, signal);
      const { views } = await (await api.client.request("ui/api/info", { signal })).json();
      if (token) storeToken(token); // Only now, so that a stale link does not replace a token that works.
      signInForm.hidden = true;
      find(document, "#sign-out").hidden = !token;
      running = new Console(api, me, views);
      starter.stop();
    } catch (error) {
      if (codeOf(error) !== "FORBIDDEN") throw error;
      askForToken("That account lacks the scope that staff need.");
    }
  });
}

/** @param {string} problem */
function askForToken(problem) {
  starter.stop();
  running?.close();
  running = undefined;
  signInForm.hidden = false;
  setText(find(document, "#sign-in-problem"), problem);
  tokenField.focus();
}

signInForm.onsubmit = (event) => {
  event.preventDefault();
  signIn(tokenIn(tokenField.value));
  tokenField.value = "";
};
find(document, "#sign-out").onclick = () => {
  storeToken(null);
  forgetDrafts();
  history.replaceState(null, "", location.pathname);
  location.reload();
};
sidebar.onclick = ({ target }) => {
  if (target instanceof Element && target.closest("a")) sidebar.togglePopover(false);
};
addEventListener("hashchange", () => {
  const linked = takeToken();
  if (linked) signIn(linked);
});
onTokenChange(() => (storedToken() ? signIn(storedToken()) : location.reload()));

signIn(takeToken() || storedToken());
