// The class behind useChat, with a plain object for its state.
// Its argument, if any, is an older major version of the SDK.
import { serve } from "./serve.js";

const version = process.argv[2];
const sdk = await import(version ? `ai-${version}` : "ai");
const { AbstractChat, DefaultChatTransport, lastAssistantMessageIsCompleteWithApprovalResponses, validateUIMessages } = sdk;

let chat, data, finishReason, loadHistory, toRun;

const view = () => ({ messages: chat.messages, error: chat.error?.message ?? null, data, finishReason, toRun });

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
    toRun = [];
    chat = new (class extends AbstractChat {})({
      id,
      transport: new DefaultChatTransport({ api, headers }),
      onData: (part) => data.push(part),
      onFinish: (end) => (finishReason = end.finishReason),
      onToolCall({ toolCall }) {
        if (!toolCall.toolCallId.includes("awaiting_client")) throw new Error("The client was given a server's tool.");
        toRun.push(toolCall);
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
  /** Gives the oldest calls of `toRun` these outputs, and says whether the SDK would send them by itself. */
  async output(...outputs) {
    for (const output of outputs) await chat.addToolOutput({ toolCallId: toRun.shift().toolCallId, ...output });
    const wouldSend = sdk.lastAssistantMessageIsCompleteWithToolCalls(chat);
    const after = await settled(chat.sendMessage());
    return { ...after, wouldSend, wouldSendAgain: sdk.lastAssistantMessageIsCompleteWithToolCalls(chat) };
  },
  async respond(...responses) {
    for (const response of responses) await chat.addToolApprovalResponse(response);
    const wouldSend = lastAssistantMessageIsCompleteWithApprovalResponses(chat);
    return { ...(await settled(chat.sendMessage())), wouldSend };
  },
});
