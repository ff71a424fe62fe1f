// The class behind useChat, with a plain object for its state.
// Its argument, if any, is an older major version of the SDK.
import { serve } from "./serve.js";

const version = process.argv[2];
const { AbstractChat, DefaultChatTransport, lastAssistantMessageIsCompleteWithApprovalResponses, validateUIMessages } =
  await import(version ? `ai-${version}` : "ai");

let chat, data, finishReason, loadHistory;

const view = () => ({ messages: chat.messages, error: chat.error?.message ?? null, data, finishReason });

async function settled(action) {
  await action;
  await validateUIMessages({ messages: chat.messages });
  return view();
}

await serve({
  open(api, id, messages = [], token = "ada") {
    const headers = { Authorization: `Bearer ${token}`, ...(version && { "AI-SDK-Version": version }) };
    loadHistory = async () => (await fetch(`${api}/${encodeURIComponent(id)}/messages`, { headers })).json();
    data = [];
    chat = new (class extends AbstractChat {})({
      id,
      transport: new DefaultChatTransport({ api, headers }),
      onData: (part) => data.push(part),
      onFinish: (end) => (finishReason = end.finishReason),
      onToolCall() {
        throw new Error("The client was asked to run a tool.");
      },
      state: {
        status: "ready",
        messages,
        snapshot: structuredClone.bind(globalThis),
        pushMessage(message) {
          this.messages = [...this.messages, structuredClone(message)];
        },
        replaceMessage(index, message) {
          this.messages = this.messages.with(index, structuredClone(message));
        },
      },
    });
  },
  view,
  send: (message, body) => settled(chat.sendMessage(message, { body })),
  load: () => settled(loadHistory().then((messages) => (chat.messages = messages))),
  keep: (count) => void (chat.messages = chat.messages.slice(0, count)),
  regenerate: () => settled(chat.regenerate()),
  resume: () => settled(chat.resumeStream()),
  leave: () => chat.stop(),
  async respond(...responses) {
    for (const response of responses) await chat.addToolApprovalResponse(response);
    const wouldSend = lastAssistantMessageIsCompleteWithApprovalResponses(chat);
    return { ...(await settled(chat.sendMessage())), wouldSend };
  },
});
