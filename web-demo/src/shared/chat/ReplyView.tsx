// One reply: its reasoning, text and tool calls, and the figures of how it was served.

import type { ComponentChildren } from "preact";
import { useState } from "preact/hooks";

import { count, duration, exact } from "../format";
import { Markdown } from "../Markdown";
import { Badge, Problem, submitting } from "../parts";
import type { Reply, ToolCall, Usage } from "./conversation";

function Calls({ calls, onResults }: { calls: ToolCall[]; onResults?: (results: string[]) => void }) {
  const [results, setResults] = useState<Record<string, string>>({});
  return (
    <form class="calls" onSubmit={submitting(() => onResults?.(calls.map(({ id }) => results[id] ?? "")))}>
      {calls.map(({ id, name, arguments: given, result }) => (
        <section key={id} class="call" aria-label="Tool call">
          <header>
            <small>Tool call</small> <code>{name}</code>
          </header>
          <pre>{given}</pre>
          {result !== undefined && <pre class="result">{result}</pre>}
          {onResults && (
            <input
              aria-label={`Result of ${name}`}
              placeholder="Type the tool's result"
              value={results[id] ?? ""}
              onInput={(event) => setResults({ ...results, [id]: event.currentTarget.value })}
            />
          )}
        </section>
      ))}
      {onResults && <button>Send results</button>}
    </form>
  );
}

function cachedText({ promptTokens, cached }: Usage): string {
  const tiers = Object.entries({ device: cached.device, host: cached.host, disk: cached.storage });
  const found = tiers.filter(([, tokens]) => tokens > 0).map(([tier, tokens]) => `${exact(tokens)} ${tier}`);
  const total = `${exact(cached.device + cached.host + cached.storage)} of ${exact(promptTokens)}`;
  return found.length > 0 ? `${total} (${found.join(", ")})` : total;
}

function Facts({ reply: { firstTokenMs, lastTokenMs, usage, path, link } }: { reply: Reply }) {
  const streamedMs = (lastTokenMs ?? 0) - (firstTokenMs ?? 0);
  const pathText = path?.join(" → ");
  const facts: Record<string, ComponentChildren> = {
    TTFT: firstTokenMs !== undefined && duration(firstTokenMs),
    Speed:
      usage &&
      usage.outputTokens > 1 &&
      streamedMs > 0 &&
      `${count(((usage.outputTokens - 1) * 1000) / streamedMs)} tok/s`,
    Tokens: usage && exact(usage.outputTokens),
    Cached: usage && cachedText(usage),
    Path: pathText && link ? <a href={link}>{pathText}</a> : pathText,
  };
  return (
    <dl class="facts">
      {Object.entries(facts).map(
        ([name, value]) =>
          value && (
            <div key={name}>
              <dt>{name}</dt>
              <dd>{value}</dd>
            </div>
          ),
      )}
    </dl>
  );
}

export function ReplyView(props: {
  reply: Reply;
  isLast: boolean;
  onRetry: () => void;
  onResults: (results: string[]) => void;
}) {
  const { reply, isLast } = props;
  const { state, reasoning, content, calls, tokens } = reply;
  const isPending = state === "streaming" && !content && calls.length === 0;
  return (
    <article class="reply" aria-label="Reply" aria-busy={state === "streaming"}>
      {reasoning && (
        <details class="reasoning">
          <summary>{isPending ? "Thinking…" : "Reasoning"}</summary>
          <Markdown text={reasoning} />
        </details>
      )}
      {isPending && !reasoning && <p class="pending">Waiting for the first token…</p>}
      {content && <Markdown text={content} />}
      {calls.length > 0 && <Calls calls={calls} onResults={isLast && state === "done" ? props.onResults : undefined} />}
      <Problem>{reply.error}</Problem>
      {state === "stopped" && <Badge tone="plain">Stopped</Badge>}
      {state === "cut" && <Badge tone="warn">Reached the token limit</Badge>}
      <footer>
        <Facts reply={reply} />
        {isLast && state !== "streaming" && (
          <button class="small" onClick={props.onRetry}>
            Try again
          </button>
        )}
      </footer>
      {tokens && (
        <details class="tokens">
          <summary>Token ids</summary>
          <code>{tokens.join(" ")}</code>
        </details>
      )}
    </article>
  );
}
