"use client";

/** React hooks over `HalClient`. This file is copied to `dist`, where the client is beside it. */

/** @import { BrowserTool, ErrorFrame, Options } from "./hal-client.js" */
import { useEffect, useInsertionEffect, useMemo, useRef, useSyncExternalStore } from "react";
import { HalClient } from "./hal-client.js";

/**
 * @typedef {Options & {url: string | URL}} ChatOptions A bundle cannot tell where the engine is, so `url` is needed.
 * @typedef {Pick<HalClient, "status" | "sessionId" | "entries" | "pending" | "decisions" | "busy" | "retrying" |
 *   "heldBy" | "userKey" | "agent" | "agents" | "examplePrompts"> & {error: ErrorFrame | null}} ChatState
 * @typedef {Pick<HalClient, "send" | "retry" | "stop" | "decide" | "answer" | "open">} ChatActions
 * @typedef {Readonly<ChatState & ChatActions & {client: HalClient}>} HalChat
 */

/**
 * A chat that is connected for as long as the component is mounted.
 * @param {ChatOptions} options
 * @returns {HalChat}
 */
export function useHalChat(options) {
  const { url, token, sessionId = null, guest, storage } = options;
  if (!url) throw new TypeError('useHalChat needs the address of the engine, such as { url: "/hal" }.');
  const latest = useLatest(options);
  // Another token string may be another user, who must see nothing of the last one's chat.
  const signIn = [typeof token === "function" || token, Boolean(guest), typeof guest === "object" && guest?.tenant];
  const store = useMemo(() => {
    const client = new HalClient({
      ...options,
      token: typeof token === "function" ? () => valueOf(latest.current.token) : token,
      context: () => valueOf(latest.current.context),
    });
    return new ChatStore(client);
  }, [String(url), Boolean(storage), ...signIn]);

  useEffect(() => store.follow(sessionId), [store, sessionId]);
  useEffect(() => {
    store.client.connect();
    return () => store.client.close();
  }, [store]);
  return useSyncExternalStore(store.subscribe, store.snapshot, store.snapshot);
}

/**
 * Offer a browser tool for as long as the component is mounted. A call runs the `run` of the latest render.
 * @template [Input=Record<string, unknown>]
 * @param {HalClient} client
 * @param {BrowserTool<Input>} tool
 */
export function useHalTool(client, tool) {
  const latest = useLatest(tool);
  useEffect(
    () => client.registerTool({ ...tool, run: (/** @type {Input} */ input, call) => latest.current.run(input, call) }),
    [client, tool.name, tool.description, JSON.stringify(tool.inputSchema)],
  );
}

/** A client's state as React needs it: an object that is replaced whenever the state changes. */
class ChatStore {
  client;
  /** @type {ChatActions} */
  #actions;
  /** @type {HalChat} */
  #snapshot;
  /** @type {Set<() => void>} */
  #listeners = new Set();
  /** The chat that the hook's `sessionId` named last. */
  #followed;

  /** @param {HalClient} client */
  constructor(client) {
    this.client = client;
    this.#followed = client.sessionId;
    this.#actions = {
      send: this.#clearingError(client.send),
      retry: this.#clearingError(client.retry),
      decide: this.#clearingError(client.decide),
      answer: this.#clearingError(client.answer),
      open: this.#clearingError(client.open),
      stop: () => client.stop(),
    };
    this.#snapshot = this.#read([], null);
    client.addEventListener("entry", () => this.#update());
    client.addEventListener("change", () => this.#update());
    client.addEventListener("error", ({ detail }) => this.#update(detail));
  }

  snapshot = () => this.#snapshot;

  subscribe = (/** @type {() => void} */ listener) => {
    this.#listeners.add(listener);
    return () => void this.#listeners.delete(listener);
  };

  /** Open the chat that the hook names, if that has changed. @param {string | null} sessionId */
  follow(sessionId) {
    if (sessionId === this.#followed) return;
    this.#followed = sessionId;
    if (sessionId !== this.client.sessionId) this.#actions.open(sessionId);
  }

  /**
   * @template {unknown[]} Args @template Result
   * @param {(...args: Args) => Result} method @returns {(...args: Args) => Result}
   */
  #clearingError(method) {
    return (...args) => {
      this.#update(null);
      return method.apply(this.client, args);
    };
  }

  /** @param {ErrorFrame | null} [error] */
  #update(error = this.#snapshot.error) {
    const { entries, status } = this.#snapshot;
    // An error that kept the client from connecting is over once it has connected. A lost chat stays lost.
    const hasRecovered = status !== "open" && this.client.status === "open" && error?.code !== "NOT_FOUND";
    this.#snapshot = this.#read(entries, hasRecovered ? null : error);
    for (const listener of this.#listeners) listener();
  }

  /** @param {ChatState["entries"]} before @param {ErrorFrame | null} error @returns {HalChat} */
  #read(before, error) {
    const { client } = this;
    const { status, sessionId, pending, decisions, busy, retrying, heldBy } = client;
    const { userKey, agent, agents, examplePrompts } = client;
    // The client changes its array in place, and React tells a change by identity.
    const isSame = before.length === client.entries.length && before.every((entry, i) => entry === client.entries[i]);
    const entries = isSame ? before : [...client.entries];
    const state = { status, sessionId, entries, pending, decisions, busy, retrying, heldBy, error };
    return { ...state, userKey, agent, agents, examplePrompts, ...this.#actions, client };
  }
}

/** A ref to the value of the latest render. It is set before any component's effects run. @template T @param {T} value */
function useLatest(value) {
  const ref = useRef(value);
  useInsertionEffect(() => {
    ref.current = value;
  });
  return ref;
}

/** @template T @param {T | (() => T)} given @returns {T} */
function valueOf(given) {
  return typeof given === "function" ? /** @type {() => T} */ (given)() : given;
}
