import { Check, Field } from "../parts";
import type { Settings } from "./conversation";

export interface Abilities {
  thinks: boolean;
  /** Requests go to an API, which takes more fields than the panel has. */
  takesExtra: boolean;
}

export const USUAL_SETTINGS: Settings = {
  system: "",
  temperature: "",
  topP: "",
  maxTokens: "",
  seed: "",
  thinking: false,
  extra: "",
};

type TextName = Exclude<keyof Settings, "thinking">;

export function SettingsPanel(props: { settings: Settings; abilities: Abilities; onChange: (to: Settings) => void }) {
  const { settings, abilities, onChange } = props;
  const bound = (name: TextName) => ({
    value: settings[name],
    onInput: (event: { currentTarget: { value: string } }) =>
      onChange({ ...settings, [name]: event.currentTarget.value }),
  });
  return (
    <aside class="settings" aria-label="Settings">
      <h2>Settings</h2>
      <Field label="System prompt">
        <textarea rows={3} {...bound("system")} />
      </Field>
      <div class="pairs">
        <Field label="Temperature">
          <input type="number" min={0} max={2} step={0.05} placeholder="default" {...bound("temperature")} />
        </Field>
        <Field label="Top-p">
          <input type="number" min={0} max={1} step={0.05} placeholder="default" {...bound("topP")} />
        </Field>
        <Field label="Max tokens">
          <input type="number" min={1} placeholder="no limit" {...bound("maxTokens")} />
        </Field>
        <Field label="Seed">
          <input type="number" min={0} placeholder="random" {...bound("seed")} />
        </Field>
      </div>
      {abilities.thinks && (
        <Check
          label="Think before answering"
          checked={settings.thinking}
          onChange={(thinking) => onChange({ ...settings, thinking })}
        />
      )}
      {abilities.takesExtra && (
        <Field label="Other request fields" hint="A JSON object: tools, response_format, regex, top_k, stop…">
          <textarea class="code" rows={6} spellcheck={false} placeholder='{"tools": […]}' {...bound("extra")} />
        </Field>
      )}
    </aside>
  );
}
