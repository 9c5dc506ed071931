// Calls to the server that served the page. Paths are relative, so a proxy may put it under a prefix.

import { useEffect, useState } from "preact/hooks";

import { reasonOf } from "../shared/format";
import { recall, remember } from "../shared/stored";

/** A poll that takes longer has failed: a frozen server must not look like a quiet one. */
const TIMEOUT_MS = 30_000;

let key = recall("sessionStorage", "key", "");

/** Fires `change` when there is a new key. */
const keyring = new EventTarget();

export function setKey(to: string) {
  key = to;
  remember("sessionStorage", "key", key);
  keyring.dispatchEvent(new Event("change"));
}

export class ApiError extends Error {
  constructor(
    message: string,
    readonly status: number,
  ) {
    super(message);
  }
}

async function refusal(response: Response): Promise<ApiError> {
  const body = (await response.json().catch(() => null)) as { message?: string; error?: { message?: string } } | null;
  const wait = response.headers.get("retry-after");
  const message = body?.error?.message ?? body?.message ?? `The server answered ${response.status}.`;
  if (response.status === 401) {
    const which = message.includes("admin") ? "admin API key" : "API key";
    return new ApiError(`This needs the server's ${which}. Enter it with the key button above.`, 401);
  }
  return new ApiError(wait ? `${message} Try again in ${wait} s.` : message, response.status);
}

export async function call(path: string, signal: AbortSignal, body?: object): Promise<Response> {
  const headers = new Headers(key ? { authorization: `Bearer ${key}` } : {});
  if (body) headers.set("content-type", "application/json");
  const request = { method: body ? "POST" : "GET", body: body && JSON.stringify(body), headers, signal };
  const response = await fetch(path, request).catch(() => {
    throw new ApiError("The server does not answer.", 0);
  });
  if (!response.ok) throw await refusal(response);
  return response;
}

export const get = async <T>(path: string) => (await call(path, AbortSignal.timeout(TIMEOUT_MS))).json() as Promise<T>;

export interface Polled<T> {
  /** The last answer, which outlives an error. */
  data?: T;
  error?: ApiError;
}

/** Asks for `path` again `everyMs` after each answer, while the tab is in sight. `null` pauses. */
export function usePoll<T>(path: string | null, everyMs: number): Polled<T> {
  const [polled, setPolled] = useState<Polled<T>>({});
  const [keys, setKeys] = useState(0);
  useEffect(() => {
    if (path === null) return;
    const ended = new AbortController();
    keyring.addEventListener("change", () => setKeys(keys + 1), { signal: ended.signal });
    const ask = async () => {
      if (ended.signal.aborted) return;
      if (!document.hidden) show(await attempt<T>(path));
      setTimeout(() => void ask(), everyMs);
    };
    const show = ({ data, error }: Polled<T>) => {
      if (!ended.signal.aborted) setPolled((last) => ({ data: data ?? last.data, error }));
    };
    void ask();
    return () => ended.abort();
  }, [path, everyMs, keys]);
  return polled;
}

async function attempt<T>(path: string): Promise<Polled<T>> {
  try {
    return { data: await get<T>(path) };
  } catch (error) {
    return { error: error instanceof ApiError ? error : new ApiError(reasonOf(error), 0) };
  }
}
