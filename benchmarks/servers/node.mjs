// Node with ws and openai: one frame for each token.
import OpenAI from "openai";
import { WebSocketServer } from "ws";

const openai = new OpenAI({ baseURL: `${process.env.MODEL_URL}/v1` });
const server = new WebSocketServer({ host: "127.0.0.1", port: Number(process.env.PORT), backlog: 2048 });

const lookUpOrder = async ({ number }) => `Order ${number} has shipped.`;
const parameters = { type: "object", properties: { number: { type: "integer" } }, required: ["number"] };
const tool = { type: "function", function: { name: "look_up_order", description: "Look an order up.", parameters } };
const tools = process.env.HAS_TOOL ? [tool] : undefined;

/** Join the streamed pieces of one call, run it, and return the two messages that record it. */
async function runTool(pieces) {
  const [call] = pieces;
  call.function.arguments = pieces.map((piece) => piece.function.arguments).join("");
  const content = await lookUpOrder(JSON.parse(call.function.arguments));
  return [
    { role: "assistant", tool_calls: [call] },
    { role: "tool", tool_call_id: call.id, content },
  ];
}

server.on("connection", (socket) => {
  const send = (frame) => socket.send(JSON.stringify(frame));
  send({ type: "connected" });
  socket.on("message", async (data) => {
    const messages = [
      { role: "system", content: "You are a helpful assistant." },
      { role: "user", content: JSON.parse(data).content },
    ];
    while (true) {
      const stream = await openai.chat.completions.create({ model: "bench", messages, tools, stream: true });
      const pieces = [];
      for await (const chunk of stream) {
        const delta = chunk.choices[0]?.delta;
        if (delta?.content) send({ type: "entry_delta", index: 1, delta: delta.content });
        else if (delta?.tool_calls) pieces.push(...delta.tool_calls);
      }
      if (!pieces.length) break;
      messages.push(...(await runTool(pieces)));
    }
    send({ type: "stream_end" });
  });
});
