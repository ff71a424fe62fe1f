/** The panel that says why a turn answered as it did: what the model was given, each step, and the cost. */

/** @import { Child } from "./elements.js" */
/** @import { Decision, Ending, Message, ModelCall, Note, Passage, PolicyVerdict, ToolCall, TurnStart, Usage } from "./types.js" */
import { argumentRows, statusText } from "../tool.js";
import { create, dotted, fill, icon, isolated } from "./elements.js";
import { counted, dollars, duration, modelName, when } from "./format.js";
import { linkToChat } from "./place.js";

/**
 * @typedef {ToolCall & {verdicts: PolicyVerdict[], decisions: Decision[], childId?: string}} Call
 * @typedef {{start: TurnStart, messages: Message[], modelCalls: ModelCall[], toolCalls: Call[], notes: Note[],
 *   ending?: Ending}} Turn
 */

/** @type {Record<string, string>} */
const VERDICTS = {
  allow: "Allowed",
  allow_and_remember: "Allowed for the whole chat",
  deny: "Denied",
  ask: "Sent for approval",
  expired: "Expired with no decision",
  withdrawn: "Withdrawn",
};
/** @type {Record<string, string>} */
const ODD_FINISHES = { length: "Reached the token limit", cut: "Cut short" };

/** Its body is built only while it is open, as a long chat has hundreds of panels. */
export function whyPanel() {
  const [summary, body] = [create("summary", ""), create("div", "body")];
  const element = create("details", "why", summary, body);
  let drawn = "";
  /** @param {Turn} turn */
  function update(turn) {
    const json = JSON.stringify(turn);
    if (json === drawn) return;
    drawn = json;
    element.classList.toggle("failed", Boolean(turn.ending?.failure));
    fill(summary, ...headline(turn));
    element.ontoggle = () => element.open && fill(body, ...sections(turn));
    if (element.open) fill(body, ...sections(turn));
  }
  return { element, update };
}

/** @param {Turn} turn */
function headline({ modelCalls, toolCalls, notes, ending }) {
  const passages = passagesOf(notes).length;
  const tokens = ending ? ending.usage.inputTokens + ending.usage.outputTokens : 0;
  const facts = dotted(
    !ending && "Not finished",
    ending?.status === "stopped" && "Stopped",
    typeof ending?.seconds === "number" && duration(ending.seconds * 1000),
    passages > 0 && counted(passages, "passage"),
    toolCalls.length > 0 && counted(toolCalls.length, "call"),
    tokens > 0 && counted(tokens, "token"),
    ending && costOf(ending.usage),
  );
  const label = ending?.failure ? `Failed: ${ending.failure.message}` : modelCalls.length ? "Why this answer" : "Details";
  return [ending?.failure && icon("alert"), create("span", "", create("b", "", label), " ", create("span", "facts", ...facts.map(unbroken)))];
}

/** A narrow line breaks between facts, and not between a number and its unit. @param {Node | string} fact */
function unbroken(fact) {
  return typeof fact === "string" ? fact.replace(/(?<=\d) /g, "\u00a0") : fact;
}

/** @param {Turn} turn */
function sections({ start, messages, modelCalls, toolCalls, notes, ending }) {
  // A tool call has the time at which the reply that made it ended, which may be when the next model call began.
  const steps = [...toolCalls, ...modelCalls].sort((a, b) => a.at.localeCompare(b.at));
  const cause = start.cause === "retry" ? "The failed turn was tried again." : start.notice;
  const others = notes.filter((note) => !isShownElsewhere(note));
  return [
    section("Cause", cause && create("p", { dir: "auto" }, cause)),
    section("What the model read instead of the message", ...messages.map(({ rewritten }) => rewritten && block(rewritten))),
    section("Context from the customer's page", start.context !== null && block(start.context)),
    section("Passages given to the model", ...passagesOf(notes).map(passageView)),
    section("Steps", steps.length > 0 && create("ol", "steps", ...steps.map((step) => ("name" in step ? toolStep(step) : modelStep(step))))),
    section("Notes of plugins", ...others.map(noteView)),
    section("Failure", ending?.failure && create("p", "", create("code", "", ending.failure.code), ` ${ending.failure.message}`)),
    section("Usage", ending && ending.usage.inputTokens > 0 && usageView(ending.usage)),
  ];
}

/** Nothing, if it has no content. @param {string} title @param {Child[]} content */
function section(title, ...content) {
  return content.some(Boolean) && create("div", "", create("h3", "", title), ...content);
}

/** @param {ModelCall} call */
function modelStep({ seconds, secondsToFirstChunk, reason, hidden, usage, provider, model, promptVersion }) {
  const facts = dotted(
    secondsToFirstChunk !== null && `First token after ${duration(secondsToFirstChunk * 1000)}`,
    tokensOf(usage),
    costOf(usage),
    ODD_FINISHES[reason],
    hidden && "Not shown to the customer",
  );
  const source = dotted(modelName({ provider, model }), promptVersion && `prompt ${promptVersion}`);
  const title = stepLine(seconds, create("b", "", "Model"), create("span", "source", ...source));
  return create("li", "", title, create("p", "note", ...facts));
}

/** @param {Call} call */
function toolStep({ name, status, seconds, result, verdicts, decisions, childId, arguments: given }) {
  return create(
    "li",
    "tool-step",
    stepLine(seconds, create("code", "", name), create("span", `tag ${status}`, statusText(status))),
    create("dl", "arguments", ...argumentRows(given)),
    ...verdicts.map((verdict) => ruling(verdict, `the policy${verdict.by && ` of ${verdict.by}`}`)),
    ...decisions.map((decision) => ruling(decision, decision.author ?? "the customer")),
    result && block(result, "Result"),
    childId && create("a", { href: linkToChat(childId) }, "Open the delegated agent's chat"),
  );
}

/** @param {number | null} seconds @param {Child[]} title */
function stepLine(seconds, ...title) {
  return create("p", "step", ...title, seconds !== null && create("span", "note", duration(seconds * 1000)));
}

/** @param {Decision} decision @param {string} who */
function ruling({ verdict, at, reason }, who) {
  const by = who && isolated(` by ${who}`);
  return create("p", "note", VERDICTS[verdict] ?? verdict, by, `, ${when(at)} `, create("q", { dir: "auto" }, reason));
}

/** @param {Usage} usage */
function usageView(usage) {
  return create("p", "", ...dotted(tokensOf(usage), costOf(usage) || "The price is not known"));
}

/** @param {Usage} usage */
function costOf({ cost }) {
  return typeof cost === "number" && dollars(cost);
}

/** @param {Usage} usage */
function tokensOf({ inputTokens, outputTokens, cachedTokens, estimated }) {
  const cached = cachedTokens ? ` (${cachedTokens.toLocaleString()} cached)` : "";
  return `${counted(inputTokens, "token")} in${cached}, ${outputTokens.toLocaleString()} out${estimated ? ", estimated" : ""}`;
}

/** @param {unknown} value A text, or JSON. @param {string} [label] */
function block(value, label) {
  const text = typeof value === "string" ? value : JSON.stringify(value, null, 2);
  return create("div", "block", label && create("span", "note", label), create("pre", { tabIndex: 0, dir: "auto" }, text));
}

/** @param {Passage} passage */
export function passageView({ source, heading, text }) {
  const place = create("figcaption", "", icon("file"), create("span", "", isolated(source, "source"), " ", isolated(heading ?? "")));
  return create("figure", "passage", place, create("blockquote", { tabIndex: 0, dir: "auto" }, text));
}

/** @param {Note} note */
function noteView({ plugin, name, data }) {
  return block(data, plugin && plugin !== name ? `${plugin}: ${name}` : name);
}

/** Documents, rules and skills each keep what they found for a message in a note. @param {Note} note */
function hasPassages({ data: { passages } }) {
  return Array.isArray(passages) && passages.every((each) => typeof each?.text === "string" && typeof each.source === "string");
}

/** @param {Note[]} notes @returns {Passage[]} */
function passagesOf(notes) {
  return notes.filter(hasPassages).flatMap(({ data }) => data.passages);
}

/** @param {Note} note */
function isShownElsewhere(note) {
  return hasPassages(note) || note.plugin === "staff" || (note.plugin === "documents" && note.name === "sources");
}
