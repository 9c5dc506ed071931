// The frame of both pages: the header, the choice of view by the address's fragment, and the theme.

import "./base.css";

import type { ComponentChildren } from "preact";
import { useEffect, useLayoutEffect, useState } from "preact/hooks";

import { Icon } from "./parts";
import { useStored } from "./stored";

export interface View {
  id: string;
  title: string;
  /** Views stay mounted while hidden, so that a reply goes on streaming. `rest` follows `#id/`. */
  render: (isShown: boolean, rest: string) => ComponentChildren;
}

function useFragment(): [string, string] {
  const [fragment, setFragment] = useState(location.hash);
  useEffect(() => {
    const follow = () => setFragment(location.hash);
    addEventListener("hashchange", follow);
    return () => removeEventListener("hashchange", follow);
  }, []);
  const [id = "", ...rest] = fragment.slice(1).split("/");
  return [id, rest.join("/")];
}

function ThemeButton() {
  const [chosen, choose] = useStored<"light" | "dark" | null>("localStorage", "theme", null);
  useLayoutEffect(() => {
    document.documentElement.style.colorScheme = chosen ?? "";
  }, [chosen]);
  const flip = () => {
    const isDark = chosen ? chosen === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    choose(isDark ? "light" : "dark");
  };
  return (
    <button class="quiet square" onClick={flip} aria-label="Switch between light and dark" title="Light or dark">
      <Icon name="theme" />
    </button>
  );
}

export function Shell({ views, children }: { views: View[]; children?: ComponentChildren }) {
  const [id, rest] = useFragment();
  const shown = views.find((view) => view.id === id) ?? views[0];
  return (
    <>
      <header class="top">
        <h1>
          <Icon name="weir" /> Weir
        </h1>
        <nav aria-label="Views">
          {views.map((view) => (
            <a key={view.id} href={`#${view.id}`} aria-current={view === shown ? "page" : undefined}>
              {view.title}
            </a>
          ))}
        </nav>
        <div class="tools">
          {children}
          <ThemeButton />
        </div>
      </header>
      {views.map((view) => (
        <main key={view.id} hidden={view !== shown} aria-label={view.title}>
          {view.render(view === shown, view === shown ? rest : "")}
        </main>
      ))}
    </>
  );
}
