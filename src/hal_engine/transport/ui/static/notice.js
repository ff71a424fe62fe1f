/** Says what went wrong, in words for someone who did not set the server up. */

/** @import { TextKey } from "./look.js" */
import { find } from "./dom.js";
import { look, t } from "./look.js";

/** @type {Record<string, TextKey>} For the other codes the server's own words are the best there are. */
const ADVICE = {
  TOO_MANY_REQUESTS: "error_too_fast",
  RATE_LIMITED: "error_model_busy",
  BUSY: "error_busy",
  SERVER_ERROR: "error_server",
};
/** @type {Record<string, TextKey>} The server says more about these, but only in English. */
const TRANSLATED = {
  UPSTREAM_ERROR: "error_unavailable",
  SERVICE_UNAVAILABLE: "error_unavailable",
  TIMEOUT: "error_unavailable",
  BUDGET_EXCEEDED: "error_budget",
};

/** @param {unknown} problem An error frame, an exception or a sentence. */
export function explain(problem) {
  const { code, message } = Object(problem);
  const key = ADVICE[code] ?? (look.language.startsWith("en") ? undefined : TRANSLATED[code]);
  return key ? t(key) : String(message ?? problem);
}

/** @typedef {ReturnType<typeof noticeIn>} Notice */

/** @param {ParentNode} root It holds the element `#notice`. */
export function noticeIn(root) {
  const dismiss = () => {
    find(root, "#notice").hidden = true;
  };
  /** @param {unknown} problem */
  const report = (problem) => {
    find(root, "#notice").hidden = false;
    find(root, "#notice span").textContent = explain(problem);
    find(root, "#notice button").onclick = dismiss;
  };
  return { report, dismiss };
}

/** For a page that has one notice, such as the staff console. */
export const { report, dismiss } = noticeIn(document);
