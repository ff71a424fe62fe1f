/** A tool call's card: its arguments, what it waits for, and how it ended. */

/** @import { Review, ToolEntry } from "./hal-client.js" */
/** @import { Host, View } from "./entries.js" */
import { childView } from "./child.js";
import { announce, clone, find, findAs, setText } from "./dom.js";
import { showFiles } from "./files.js";
import { look, setSentence, t } from "./look.js";
import { approvalForm, questionForm } from "./prompts.js";

/** Each status is also the key of its text. @param {string} status */
export function statusText(status) {
  return look.strings[status] ?? status;
}

/** @param {Host} host @returns {View<ToolEntry>} */
export function toolView(host) {
  const element = clone("tool");
  const [progress, prompt] = [find(element, ".progress"), find(element, ".prompt")];
  const child = childView(element, host);
  return {
    element,
    refreshNotes: child.refreshNotes,
    update(entry) {
      const { status, toolName, toolInput, toolCallId } = entry;
      Object.assign(element.dataset, { status, tool: toolName });
      setText(find(element, ".name"), toolName);
      setText(find(element, ".status"), statusText(entry.review?.verdict === "expired" ? "expired" : status));
      setText(progress, entry.progress ?? "");
      progress.hidden = !entry.progress;
      showReview(find(element, ".review"), host, entry.review);
      showOutcome(element, entry);
      find(element, "dl").replaceChildren(...argumentRows(toolInput));
      showFiles(find(element, ".files"), host, entry.files ?? []);
      host.drawCard?.(find(element, ".host-card"), entry);
      child.update(entry);

      // The call is only described in full, with an expiry, once its `tool_status` has come.
      const awaited = entry.expiresAt ? status : null;
      if (prompt.dataset.expiresAt === (entry.expiresAt ?? "")) return;
      prompt.dataset.expiresAt = entry.expiresAt ?? "";
      if (prompt.matches(":focus-within")) find(element, "summary").focus({ preventScroll: true });
      prompt.replaceChildren();
      if (!host.owner) return;
      if (awaited === "awaiting_approval") {
        findAs(element, "details", HTMLDetailsElement).open = true;
        prompt.append(approvalForm(host.owner, toolCallId, visible(entry.reason ?? "")));
        announce(`${t("needs_approval", { name: toolName })} ${entry.reason ?? ""}`.trim());
      } else if (awaited === "awaiting_answer") {
        prompt.append(questionForm(host.owner, entry));
        announce(t("asks", { question: entry.question }));
      }
    },
  };
}

/** Says where a call that needs staff stands. @param {HTMLElement} element @param {Host} host @param {Review} [review] */
function showReview(element, host, review) {
  const { verdict, author = "", reason = "" } = review ?? {};
  element.hidden = !review || (!verdict && !host.owner);
  if (review) setSentence(find(element, "span"), `review_${verdict ?? "pending"}`, { name: author });
  setText(find(element, "q"), reason);
}

/** Shows the user's answer or their reason for denying, or says that the call failed. @param {HTMLElement} card @param {ToolEntry} call */
function showOutcome(card, { status, outcome: { question = "", answer, reason, error } = {} }) {
  let label = "";
  if (answer) label = t("answered");
  else if (reason) label = t("reason_given");
  else if (status === "failed" && !error) label = t("call_failed");
  else if (status === "interrupted") label = t("call_interrupted");
  const words = answer?.join(", ") ?? reason ?? error ?? "";
  const [asked, outcome] = [find(card, ".asked"), find(card, ".outcome")];
  setText(asked, question);
  asked.hidden = !question;
  setText(find(outcome, "span"), label);
  setText(find(outcome, "bdi"), words);
  outcome.hidden = !label && !words;
}

/** The terms and descriptions of a `dl` that lists a call's arguments. @param {Record<string, unknown>} toolInput */
export function argumentRows(toolInput) {
  return Object.entries(toolInput).flatMap(argument);
}

/** @param {[string, unknown]} argument */
function argument([name, value]) {
  const text = typeof value === "string" ? value : JSON.stringify(value, null, 2);
  return [
    Object.assign(document.createElement("dt"), { textContent: visible(name) }),
    Object.assign(document.createElement("dd"), { textContent: visible(text) }),
  ];
}

/** Characters that reorder text would let a call look like another when it is approved. @param {string} text */
export function visible(text) {
  return text.replace(/\p{Bidi_Control}/gu, (mark) => `\\u${mark.charCodeAt(0).toString(16).padStart(4, "0")}`);
}
