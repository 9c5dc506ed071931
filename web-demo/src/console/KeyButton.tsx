import { useEffect, useRef, useState } from "preact/hooks";

import { Field, Icon, Problem, submitting } from "../shared/parts";
import { ApiError, get, setKey } from "./api";

/** Opens a dialog for the API key, as it also does by itself once the server asks for one. */
export function KeyButton({ isNeeded }: { isNeeded: boolean }) {
  const dialog = useRef<HTMLDialogElement>(null);
  const [typed, setTyped] = useState("");
  const [problem, setProblem] = useState<string>();
  const open = () => dialog.current?.showModal();
  useEffect(() => {
    if (isNeeded) open();
  }, [isNeeded]);

  async function save() {
    // A header carries bytes, and the server compares them with the key's UTF-8.
    setKey(String.fromCharCode(...new TextEncoder().encode(typed.trim())));
    const isRefused = await get("model_info").then(
      () => false,
      (error: unknown) => error instanceof ApiError && error.status === 401,
    );
    setProblem(isRefused ? "The server does not accept this key." : undefined);
    if (!isRefused) dialog.current?.close();
  }

  return (
    <>
      <button class="quiet square" aria-label="API key" title="API key" onClick={open}>
        <Icon name="key" />
      </button>
      <dialog ref={dialog} aria-label="API key">
        <form class="card" onSubmit={submitting(() => void save())}>
          <h2>API key</h2>
          <p class="muted">
            Chat takes the server's <code>--api-key</code>. If it has an <code>--admin-api-key</code>, the other views
            need that one. One of several keys also shows its own usage.
          </p>
          <Field label="Key" hint="It is kept until this tab closes.">
            <input
              type="password"
              autocomplete="off"
              value={typed}
              onInput={(event) => setTyped(event.currentTarget.value)}
            />
          </Field>
          <Problem>{problem}</Problem>
          <div class="row">
            <button class="primary">Use this key</button>
            <button type="button" onClick={() => dialog.current?.close()}>
              Cancel
            </button>
          </div>
        </form>
      </dialog>
    </>
  );
}
