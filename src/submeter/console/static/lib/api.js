// Calls the same API as any other client, with the session's cookie in place of a key.

import { address, visit } from "./visit.js";

const ROLES = ["user", "manager", "operator"];

/** Who is signed in: `tenant`, `role`, `name` and `csrf_token`. It is null when nobody is. */
export let session = null;

export function setSession(value) {
  session = value;
}

export function can(role) {
  return ROLES.indexOf(session?.role) >= ROLES.indexOf(role);
}

export class ApiError extends Error {
  constructor({ message, param, code }, status) {
    super(message);
    Object.assign(this, { param, code, status });
  }
}

/** The response, whatever its status. */
export async function attempt(method, path, { query, body, headers, signal } = {}) {
  const json = body !== undefined && !(body instanceof FormData || body instanceof Blob);
  const sent = {
    ...(json && { "Content-Type": "application/json" }),
    ...(session && method !== "GET" && { "X-CSRF-Token": session.csrf_token }),
    ...headers,
  };
  try {
    return await fetch(address(path, query), {
      method,
      headers: sent,
      body: json ? JSON.stringify(body) : body,
      signal,
    });
  } catch (error) {
    throw signal?.aborted
      ? error
      : new ApiError({ message: "The server cannot be reached. Check that it is running." });
  }
}

/** The response, or else the API's own message as an `ApiError`. */
export async function open(method, path, options) {
  const response = await attempt(method, path, options);
  if (response.ok) return response;
  if (response.status === 401 && session) dispatchEvent(new Event("session-ended"));
  const answer = await response.json().catch(() => null); // A proxy answers in its own way.
  throw new ApiError(
    answer?.error ?? { message: `The server answered ${response.status}. Try again.` },
    response.status,
  );
}

export async function call(method, path, options) {
  return (await open(method, path, options)).json();
}

export function get(path, query, signal = visit.signal) {
  return call("GET", path, { query, signal });
}

export async function list(path, query, signal) {
  return (await get(path, query, signal)).data;
}

export function post(path, body, query) {
  return call("POST", path, { body, query });
}

export function upload(path, fields) {
  const body = new FormData();
  for (const [name, value] of Object.entries(fields)) if (value != null) body.append(name, value);
  return post(path, body);
}

/** The whole lines of a response, as they arrive. */
export async function* lines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const whole = (rest + part.value).split("\n");
    rest = whole.pop();
    yield* whole.filter(Boolean);
  }
}
