/** A failure, as an exception and as an error frame. */

/** @import { ErrorFrame } from "./types.js" */

export class HalError extends Error {
  /** @param {string} code @param {string} message @param {number} [retryAfterMs] */
  constructor(code, message, retryAfterMs) {
    super(message);
    this.name = "HalError";
    this.code = code;
    this.retryAfterMs = retryAfterMs;
  }
}

/** @param {unknown} error @returns {ErrorFrame} */
export function errorFrame(error) {
  const { code, message, retryAfterMs } =
    error instanceof HalError ? error : new HalError("SERVICE_UNAVAILABLE", `Could not connect: ${error}`);
  return { type: "error", code, message, ...(retryAfterMs ? { retryAfterMs } : {}) };
}
