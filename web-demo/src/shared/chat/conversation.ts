// A conversation's state, and the making of one reply by whichever model a page has.

import { useEffect, useRef, useState } from "preact/hooks";

import { reasonOf } from "../format";
import { recall, remember } from "../stored";

/** As they are typed. An empty number leaves the choice to the model. */
export interface Settings {
  system: string;
  temperature: string;
  topP: string;
  maxTokens: string;
  seed: string;
  thinking: boolean;
  /** A JSON object of further fields for the request. */
  extra: string;
}

export const numberIn = (text: string) => (text.trim() === "" ? undefined : Number(text));

export interface ToolCall {
  id: string;
  name: string;
  arguments: string;
  /** What the user answered for the tool. */
  result?: string;
}

export interface Usage {
  promptTokens: number;
  outputTokens: number;
  cached: { device: number; host: number; storage: number };
}

export interface Reply {
  role: "assistant";
  state: "streaming" | "done" | "stopped" | "cut" | "failed";
  content: string;
  reasoning: string;
  calls: ToolCall[];
  error?: string;
  /** Both from the moment of sending, on this page's clock. */
  firstTokenMs?: number;
  lastTokenMs?: number;
  usage?: Usage;
  /** The processes that served it, and the address of their account of it. */
  path?: string[];
  link?: string;
  tokens?: number[];
}

export type Turn = { role: "user"; content: string } | Reply;

export interface Job {
  turns: Turn[];
  settings: Settings;
  signal: AbortSignal;
  /** Changes the reply. */
  edit: (change: (reply: Reply) => void) => void;
  /** Changes it because a token has arrived. */
  grow: (change: (reply: Reply) => void) => void;
}

export type Responder = (job: Job) => Promise<void>;

const isStreaming = (turn: Turn) => turn.role === "assistant" && turn.state === "streaming";

/** A reply that failed before it said anything is no part of what a model is sent. */
const saysSomething = (turn: Turn) => turn.content !== "" || (turn.role === "assistant" && turn.calls.length > 0);

export function useConversation(name: string, respond: Responder, settings: Settings) {
  const [turns, setTurns] = useState(() =>
    recall<Turn[]>("sessionStorage", name, []).filter((turn) => !isStreaming(turn)),
  );
  const stopper = useRef<AbortController | null>(null);
  const isBusy = turns.some(isStreaming);
  useEffect(() => remember("sessionStorage", name, turns), [name, isBusy, turns.length, isBusy ? null : turns]);

  async function answer(earlier: Turn[]) {
    const reply: Reply = { role: "assistant", state: "streaming", content: "", reasoning: "", calls: [] };
    const { signal } = (stopper.current = new AbortController());
    const sent = performance.now();
    const edit: Job["edit"] = (change) => {
      change(reply);
      // The reply is changed in place, so a late edit reaches it wherever the conversation has gone since.
      setTurns((turns) => [...turns]);
    };
    const grow: Job["grow"] = (change) => {
      reply.lastTokenMs = performance.now() - sent;
      reply.firstTokenMs ??= reply.lastTokenMs;
      edit(change);
    };
    setTurns([...earlier, reply]);
    try {
      await respond({ turns: earlier.filter(saysSomething), settings, signal, edit, grow });
    } catch (error) {
      if (!signal.aborted) Object.assign(reply, { state: "failed", error: reasonOf(error) });
    }
    edit(() => {
      if (reply.state === "streaming") reply.state = signal.aborted ? "stopped" : "done";
    });
  }

  return {
    turns,
    isBusy,
    send: (content: string) => void answer([...turns, { role: "user", content }]),
    retry: () => void answer(turns.slice(0, -1)),
    sendResults: (reply: Reply, results: string[]) => {
      const calls = reply.calls.map((call, index) => ({ ...call, result: results[index] ?? "" }));
      void answer([...turns.slice(0, -1), { ...reply, calls }]);
    },
    stop: () => stopper.current?.abort(),
    clear: () => setTurns([]),
  };
}
