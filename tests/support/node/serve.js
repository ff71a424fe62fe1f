// Lets a test call `commands` by name: one JSON line in, one out. Calls may overlap.
import { createInterface } from "node:readline";

/** Imports a module from its source. Its own imports are looked up from this folder. */
export function load(source) {
  const resolved = source.replaceAll(/ from "(.+?)"/g, (_, name) => ` from "${import.meta.resolve(name)}"`);
  return import(`data:text/javascript,${encodeURIComponent(resolved)}`);
}

export async function serve(commands) {
  for await (const line of createInterface({ input: process.stdin })) {
    const { id, name, args } = JSON.parse(line);
    Promise.resolve()
      .then(() => commands[name](...args))
      .then(
        (value = null) => console.log(JSON.stringify({ id, value })),
        (error) => console.log(JSON.stringify({ id, crash: String(error.stack) })),
      );
  }
  process.exit();
}
