/** Mistakes that the package's types must catch. If a type became `any`, tsc would report the unused comment. */

import { HalClient } from "hal-engine-client";
import { useHalChat } from "hal-engine-client/react";

// @ts-expect-error The hook needs a url.
const chat = useHalChat({});
// @ts-expect-error There is no such verdict.
chat.decide("call", "yes");
// @ts-expect-error A tool entry has no content.
chat.entries[0]?.content;
// @ts-expect-error The detail of this event is an index.
new HalClient().addEventListener("entry", ({ detail }) => detail.role);
// @ts-expect-error There is no such status.
chat.client.status === "ready";
// @ts-expect-error A pending message has no role.
chat.pending[0]?.role;
