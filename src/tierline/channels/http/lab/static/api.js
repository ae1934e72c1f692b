// The only file that talks to the server. Its URLs are relative, so the app may be mounted under any prefix.

import { token } from "./address.js";
import { parse } from "./format.js";

const MAX_RETRY_DELAY = 8000;

class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** A tag for paths, which keeps an id within its own segment. */
export const path = (parts, ...values) => String.raw({ raw: parts }, ...values.map(encodeURIComponent));
export const get = async (route) => parse(await (await request(route)).text());

export async function post(route, body = {}) {
  const options = { method: "POST", body: JSON.stringify(body), headers: { "Content-Type": "application/json" } };
  return parse(await (await request(route, options)).text());
}

async function request(route, options = {}) {
  const headers = { Authorization: `Bearer ${token()}`, ...options.headers };
  const response = await fetch(`v1/${route}`, { ...options, headers, cache: "no-store" }).catch(() => {
    throw new ApiError("The server did not answer. Check that it is running, and try again.", 0);
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  if (response.status === 401) dispatchEvent(new Event("signedout"));
  throw new ApiError(body.error ?? `The server answered with status ${response.status}.`, response.status);
}

/**
 * Gives `reader` each of a session's events once, with its view changes, however often the connection breaks, until
 * `signal` aborts. It uses fetch because an EventSource cannot send a token.
 */
export async function follow(session, reader, signal) {
  for (let delay = 250; !signal.aborted; delay = Math.min(delay * 2, MAX_RETRY_DELAY)) {
    try {
      const headers = { "Last-Event-ID": String(reader.seq) };
      const response = await request(path`sessions/${session}/events?until=never&view=true`, { headers, signal });
      reader.connected();
      for await (const events of batches(response.body)) {
        reader.receive(events);
        delay = 250;
      }
    } catch (error) {
      const isTransient = error.status === 0 || error.status === 429 || error.status >= 500;
      if (!isTransient) throw error;
    }
    if (signal.aborted) return;
    reader.disconnected();
    await new Promise((wake) => setTimeout(wake, delay));
  }
}

async function* batches(body) {
  const chunks = body.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  for (let chunk; !(chunk = await chunks.read().catch(() => ({ done: true }))).done;) {
    const lines = chunk.value.split("\n");
    lines[0] = partialLine + lines[0];
    partialLine = lines.pop();
    yield lines.filter((line) => line.startsWith("data:")).map((line) => parse(line.slice(5)));
  }
}
