// The chat view of both pages.

import "./chat.css";

import type { ComponentChildren } from "preact";
import { useLayoutEffect, useRef, useState } from "preact/hooks";

import { submitting } from "../parts";
import { useStored } from "../stored";
import { type Responder, type Settings, useConversation } from "./conversation";
import { ReplyView } from "./ReplyView";
import { type Abilities, SettingsPanel, USUAL_SETTINGS } from "./SettingsPanel";

/** A reader this near the end is taken to be following it. */
const FOLLOWING_PX = 60;

interface Props {
  /** Tells stored conversations apart. */
  name: string;
  respond: Responder;
  abilities: Abilities;
  /** Shown until the first message. */
  welcome: ComponentChildren;
}

function Composer(props: {
  isBusy: boolean;
  onSend: (text: string) => void;
  onStop: () => void;
  children: ComponentChildren;
}) {
  const [text, setText] = useState("");
  const send = () => {
    if (props.isBusy || !text.trim()) return;
    props.onSend(text);
    setText("");
  };
  const onKeyDown = (event: KeyboardEvent) => {
    if (event.key === "Escape") props.onStop();
    if (event.key === "Enter" && !event.shiftKey && !event.isComposing) submitting(send)(event);
  };
  return (
    <form class="composer" onSubmit={submitting(send)}>
      <textarea
        aria-label="Message"
        placeholder="Write a message"
        rows={2}
        autofocus
        value={text}
        onInput={(event) => setText(event.currentTarget.value)}
        onKeyDown={onKeyDown}
      />
      <div class="row">
        {props.children}
        <small class="keys">Enter sends · Shift+Enter adds a line · Esc stops</small>
        <button type="button" class={props.isBusy ? "" : "primary"} onClick={props.isBusy ? props.onStop : send}>
          {props.isBusy ? "Stop" : "Send"}
        </button>
      </div>
    </form>
  );
}

export function Chat({ name, respond, abilities, welcome }: Props) {
  const [settings, setSettings] = useStored<Settings>("sessionStorage", "settings", USUAL_SETTINGS);
  const [showsSettings, showSettings] = useState(() => matchMedia("(min-width: 1100px)").matches);
  const chat = useConversation(name, respond, { ...settings, thinking: settings.thinking && abilities.thinks });
  const log = useRef<HTMLDivElement>(null);
  const follows = useRef(true);
  useLayoutEffect(() => {
    if (follows.current) log.current?.scrollTo(0, log.current.scrollHeight);
  });
  const onScroll = ({ currentTarget: box }: { currentTarget: HTMLElement }) => {
    follows.current = box.scrollHeight - box.scrollTop - box.clientHeight < FOLLOWING_PX;
  };
  const send = (text: string) => {
    follows.current = true;
    chat.send(text);
  };
  return (
    <div class="chat">
      <div class="log" role="log" aria-label="Conversation" aria-busy={chat.isBusy} ref={log} onScroll={onScroll}>
        {chat.turns.length === 0 && <div class="welcome">{welcome}</div>}
        {chat.turns.map((turn, index) =>
          turn.role === "user" ? (
            <article key={index} class="question verbatim" aria-label="You">
              {turn.content}
            </article>
          ) : (
            <ReplyView
              key={index}
              reply={turn}
              isLast={index === chat.turns.length - 1}
              onRetry={chat.retry}
              onResults={(results) => chat.sendResults(turn, results)}
            />
          ),
        )}
      </div>
      <Composer isBusy={chat.isBusy} onSend={send} onStop={chat.stop}>
        <button type="button" class="quiet" disabled={chat.isBusy || chat.turns.length === 0} onClick={chat.clear}>
          New chat
        </button>
        <button type="button" class="quiet" aria-expanded={showsSettings} onClick={() => showSettings(!showsSettings)}>
          Settings
        </button>
      </Composer>
      {showsSettings && <SettingsPanel settings={settings} abilities={abilities} onChange={setSettings} />}
    </div>
  );
}
