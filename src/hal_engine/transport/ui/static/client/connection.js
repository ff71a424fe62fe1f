/** Keeps a socket to the engine open, and hands on what comes in. */

/** @import { Status, Token } from "../hal-client.js" */
/** @import { Http } from "./http.js" */
/** @import { SignIn } from "./sign-in.js" */
/** @import { ErrorFrame, Frame } from "./types.js" */
import { errorFrame } from "./errors.js";
import { pause } from "./random.js";
import { SUBPROTOCOL } from "./sign-in.js";

/**
 * @typedef {object} Owner What a connection asks of its client, and tells it. Any of these may end the attempt.
 * @property {() => URL} address The socket's address.
 * @property {() => void} onSignIn An attempt has its token, and has not reached the server yet.
 * @property {(frames: Frame[]) => void} onJoin The `connected` frame has come, with all of a rejoin.
 * @property {(frame: Frame) => void} onFrame
 * @property {() => void} onHeartbeat
 * @property {(code: number) => void} onClose The socket has closed, and the attempt is about to end.
 * @property {() => void} onAttemptEnd
 * @property {() => void} onStatus
 * @property {(error: ErrorFrame) => void} onError
 */

const HEARTBEAT_MS = 10_000;

export class Connection {
  /** @type {Status} */
  status = "closed";
  /** The size of the largest frame that the current socket has been given. */
  largestBytes = 0;

  #signIn;
  #http;
  #owner;
  /** @type {WebSocket | null} */
  #socket = null;
  #attempt = new AbortController();
  #failures = 0;
  /** Whether a guest's token has been replaced since the last join, so that it is replaced only once. */
  #hasNewGuest = false;

  /** @param {SignIn} signIn @param {Http} http @param {Owner} owner */
  constructor(signIn, http, owner) {
    this.#signIn = signIn;
    this.#http = http;
    this.#owner = owner;
  }

  get isOpen() {
    return this.status === "open";
  }

  /** Whether it has stopped trying to connect. */
  get isStopped() {
    return this.status === "closed" || this.status === "unauthorized";
  }

  /** It aborts when the current attempt ends, and takes that attempt's timers and listeners with it. */
  get signal() {
    return this.#attempt.signal;
  }

  /** Begin anew, in place of any socket that is open. */
  start() {
    this.#failures = 0;
    this.#hasNewGuest = false;
    this.#dial("connecting");
  }

  /** @param {"closed" | "unauthorized"} status */
  stop(status) {
    this.#endAttempt();
    this.#setStatus(status);
  }

  /** @param {object} frame @returns {number} Its size in bytes. */
  write(frame) {
    const text = JSON.stringify(frame);
    const { size } = new Blob([text]);
    this.#socket?.send(text);
    this.largestBytes = Math.max(this.largestBytes, size);
    return size;
  }

  /** Run an action later, unless the attempt ends first. @param {number} ms @param {() => void} action */
  after(ms, action) {
    const timer = setTimeout(action, ms);
    this.signal.addEventListener("abort", () => clearTimeout(timer));
  }

  /** @param {Status} status */
  async #dial(status) {
    const signal = this.#endAttempt();
    this.#setStatus(status);
    try {
      const token = await this.#signIn.credential();
      if (signal.aborted) return;
      this.#signIn.use(token);
      this.#owner.onSignIn();
      if (signal.aborted) return;
      this.#signIn.guest?.onReplaced(token, signal, () => this.#dial("reconnecting"));
      this.#socket = new WebSocket(this.#owner.address(), token ? [SUBPROTOCOL, token] : [SUBPROTOCOL]);
      this.#listen(this.#socket, token, signal);
      this.#watch(this.#socket, signal);
    } catch (error) {
      if (signal.aborted) return;
      const frame = errorFrame(error);
      if (frame.code === "UNAUTHORIZED") return this.#refused(frame);
      if (this.#signIn.guest?.isWanted) {
        this.#signIn.assumeGuest();
        this.#owner.onSignIn();
      }
      if (signal.aborted) return;
      this.#reconnect(frame.retryAfterMs);
      this.#owner.onError(frame);
    }
  }

  /** @param {WebSocket} socket @param {Token} token @param {AbortSignal} signal */
  #listen(socket, token, signal) {
    /** @type {Frame[]} A rejoin is held back until it is whole, so that nothing flickers. */
    const held = [];
    let isGreeted = false;

    /** @param {MessageEvent<string>} event */
    const onMessage = ({ data }) => {
      const frame = /** @type {Frame} */ (JSON.parse(data));
      isGreeted = true;
      if (this.isOpen) return this.#owner.onFrame(frame);
      held.push(frame);
      // The server reads nothing until it has sent the whole rejoin, so a pong marks the end of it.
      if (frame.type === "connected" && frame.resumed) return this.#ping();
      if (frame.type !== "connected" && frame.type !== "pong") return;
      this.status = "open";
      this.#hasNewGuest = false;
      this.#owner.onJoin(held.splice(0));
    };

    /** @param {CloseEvent} event */
    const onClose = async ({ code }) => {
      this.#owner.onClose(code);
      if (signal.aborted) return;
      if (isGreeted) return this.#reconnect();
      // A browser hides the status of a handshake, so ask over HTTP whether the token was at fault.
      const refusal = await this.#http.fetch("chats?limit=1", { signal }, token).then(() => null, errorFrame);
      if (signal.aborted) return;
      if (refusal?.code !== "UNAUTHORIZED") return this.#reconnect(refusal?.retryAfterMs);
      if (this.#hasNewGuest || !this.#signIn.guest?.forget(token)) return this.#refused(refusal);
      this.#hasNewGuest = true;
      this.#dial(this.status);
    };

    socket.addEventListener("message", onMessage, { signal });
    socket.addEventListener("close", onClose, { signal });
  }

  /**
   * Give up on a link that moves nothing from one heartbeat to the next.
   * @param {WebSocket} socket @param {AbortSignal} signal
   */
  #watch(socket, signal) {
    let isHeard = true;
    let unsent = 0;
    const timer = setInterval(() => {
      const isUploading = socket.bufferedAmount > 0 && socket.bufferedAmount !== unsent;
      if (!isHeard && !isUploading) return this.#reconnect();
      if (this.isOpen) {
        this.#failures = 0; // Not on opening: a server that accepts and then closes needs a pause too.
        this.#ping();
        this.#owner.onHeartbeat();
      }
      isHeard = false;
      unsent = socket.bufferedAmount;
    }, HEARTBEAT_MS);
    socket.addEventListener("message", () => (isHeard = true), { signal });
    signal.addEventListener("abort", () => clearInterval(timer));
  }

  #ping() {
    this.write({ type: "ping", timestamp: Date.now() });
  }

  #reconnect(atLeastMs = 0) {
    const signal = this.#endAttempt();
    const dial = () => this.#dial("reconnecting");
    this.after(Math.max(atLeastMs, pause(this.#failures++)), dial);
    addEventListener("online", dial, { signal });
    document.addEventListener("visibilitychange", () => document.hidden || dial(), { signal });
    this.#setStatus("reconnecting");
  }

  /** @param {ErrorFrame} error */
  #refused(error) {
    this.stop("unauthorized");
    this.#owner.onError(error);
  }

  /** @returns {AbortSignal} The next attempt's signal. */
  #endAttempt() {
    this.#attempt.abort();
    this.#attempt = new AbortController();
    this.#socket?.close();
    this.#socket = null;
    this.largestBytes = 0;
    this.#owner.onAttemptEnd();
    return this.signal;
  }

  /** @param {Status} status */
  #setStatus(status) {
    this.status = status;
    this.#owner.onStatus();
  }
}
