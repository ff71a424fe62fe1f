// AG-UI's own client, which checks the shape and the order of every event.
import { randomUUID } from "node:crypto";
import { HttpAgent } from "@ag-ui/client";
import { serve } from "./serve.js";

let agent;

async function run(resume, forwardedProps) {
  const events = [];
  let error = null;
  await agent
    .runAgent({ resume, forwardedProps }, { onEvent: ({ event }) => void events.push(event) })
    .catch((cause) => (error = cause.payload ?? cause.message));
  return { messages: agent.messages, interrupts: agent.pendingInterrupts, events, error };
}

await serve({
  open(url, threadId, initialMessages = []) {
    agent = new HttpAgent({ url, threadId, initialMessages, headers: { Authorization: "Bearer ada" } });
  },
  view: () => ({ messages: agent.messages }),
  run,
  send(content, resume, forwardedProps) {
    agent.addMessage({ id: randomUUID(), role: "user", content });
    return run(resume ?? undefined, forwardedProps);
  },
  leave: () => agent.abortRun(),
});
