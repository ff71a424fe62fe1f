// The smallest thread that assistant-ui can draw, inside the example of docs/clients/ai-sdk.md.
import { ActionBarPrimitive, ComposerPrimitive, MessagePrimitive, ThreadPrimitive } from "@assistant-ui/react";
import { createRoot } from "react-dom/client";
import { Assistant } from "./assistant-ui.jsx";

function Message() {
  return (
    <MessagePrimitive.Root>
      <MessagePrimitive.Parts />
      <ActionBarPrimitive.Edit>Edit</ActionBarPrimitive.Edit>
    </MessagePrimitive.Root>
  );
}

function Composer() {
  return (
    <ComposerPrimitive.Root>
      <ComposerPrimitive.Input />
    </ComposerPrimitive.Root>
  );
}

createRoot(document.querySelector("main")).render(
  <Assistant url={new URLSearchParams(location.search).get("url")} token="ada">
    <ThreadPrimitive.Messages components={{ Message, EditComposer: Composer }} />
    <Composer />
  </Assistant>,
);
