/** Fills `dist` with the browser client that the engine serves, and the hooks. `tsc` then adds their types. */

import { cpSync, rmSync } from "node:fs";

const STATIC = "../src/hal_engine/transport/ui/static";

rmSync("dist", { recursive: true, force: true });
cpSync(`${STATIC}/client`, "dist/client", { recursive: true });
cpSync(`${STATIC}/hal-client.js`, "dist/hal-client.js");
cpSync("react.js", "dist/react.js");
cpSync("../LICENSE", "dist/LICENSE");
