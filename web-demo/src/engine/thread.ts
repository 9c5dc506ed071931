// The page's end of a worker thread.

import { type Remote, wrap } from "comlink";

import type { Engine } from "./worker";

export class Thread {
  readonly #worker = new Worker(new URL("worker.js", import.meta.url), { type: "module" });
  readonly #engine = wrap<Engine>(this.#worker);
  readonly #ended = Promise.withResolvers<never>();

  hasEnded = false;

  constructor() {
    this.#worker.onerror = (event) => this.end(`The engine has stopped: ${event.message || "its files did not load"}`);
    this.#ended.promise.catch(() => undefined);
  }

  /** Fails, instead of waiting for ever, if the thread ends first. */
  ask<T>(question: (engine: Remote<Engine>) => Promise<T>): Promise<T> {
    return Promise.race([this.#ended.promise, question(this.#engine)]);
  }

  /** Frees its memory and its device. */
  end(reason = "It was stopped.") {
    this.hasEnded = true;
    this.#worker.terminate();
    this.#ended.reject(new Error(reason));
  }
}
