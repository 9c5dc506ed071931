// State that outlives a reload. A browser may refuse storage, and the page must work all the same.

import { useEffect, useState } from "preact/hooks";

type Place = "localStorage" | "sessionStorage";

/** The version is that of every stored value's shape. */
const key = (name: string) => `weir-v1:${name}`;

export function recall<T>(place: Place, name: string, usual: T): T {
  try {
    return (JSON.parse(window[place].getItem(key(name)) ?? "null") as T | null) ?? usual;
  } catch {
    return usual;
  }
}

export function remember(place: Place, name: string, value: unknown) {
  try {
    window[place].setItem(key(name), JSON.stringify(value));
  } catch {
    // It is then kept until the page closes.
  }
}

export function useStored<T>(place: Place, name: string, usual: T) {
  const state = useState(() => recall(place, name, usual));
  const [value] = state;
  useEffect(() => remember(place, name, value), [place, name, value]);
  return state;
}
