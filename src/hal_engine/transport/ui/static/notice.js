/** Says what went wrong, in words for someone who did not set the server up. */

import { find } from "./dom.js";

/** @type {Record<string, string>} For the other codes the server's own words are the best there are. */
const ADVICE = {
  TOO_MANY_REQUESTS: "You are going a little fast. Wait a moment, then try again.",
  RATE_LIMITED: "The model is busy right now. Try again in a moment.",
  BUSY: "The assistant is still answering. Wait for it, or press Stop.",
  SERVER_ERROR: "Something went wrong on the server. Try again.",
};

/** @param {unknown} problem An error frame, an exception or a sentence. */
export function explain(problem) {
  const { code, message } = Object(problem);
  return ADVICE[code] ?? String(message ?? problem);
}

/** @param {unknown} problem */
export function report(problem) {
  find(document, "#notice").hidden = false;
  find(document, "#notice span").textContent = explain(problem);
  find(document, "#notice button").onclick = dismiss;
}

export function dismiss() {
  find(document, "#notice").hidden = true;
}
