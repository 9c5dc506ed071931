// Finds a checkpoint's files on the hub, at a URL or in a folder, and keeps what it downloads.

const HUB = "https://huggingface.co";
export const CACHE = "weir-models-v1";

const INDEX = "model.safetensors.index.json";
const NEEDED = ["config.json", "tokenizer.json"];
const OPTIONAL = ["generation_config.json", "tokenizer_config.json", "chat_template.jinja", INDEX];

/** WebAssembly has 4 GiB of addresses, which must hold every file, and one file at most half of them. */
const MAX_FILE_BYTES = 2 ** 31 - 1;
const MAX_TOTAL_BYTES = 3e9;
const TOO_LARGE = "This model is too large for a browser, which can load 3 GB in files of up to 2 GB.";

/** A name on the hub or the URL of a folder; or the files of a local one. */
export type Origin = string | File[];

export interface Progress {
  doneBytes: number;
  totalBytes: number;
  /** How much of what is done came from an earlier download. */
  cachedBytes: number;
}

/** A file that exists, and has not been read yet. */
interface Found {
  /** 0 if its server does not say. */
  size: number;
  isCached: boolean;
  read: (onBytes: (count: number) => void) => Promise<Blob>;
}

type Finder = (name: string) => Promise<Found | undefined>;

const held = (blob: Blob, isCached: boolean): Found => ({
  size: blob.size,
  isCached,
  read: (onBytes) => {
    onBytes(blob.size);
    return Promise.resolve(blob);
  },
});

function inFolder(files: File[]): Finder {
  const atTop = files.filter((file) => file.webkitRelativePath.split("/").length <= 2);
  return (name) => {
    const file = atTop.find((file) => file.name === name);
    return Promise.resolve(file && held(file, false));
  };
}

const versionOf = ({ headers }: Response) => headers.get("etag") ?? headers.get("last-modified") ?? "";

async function download(url: string, version: string, cache: Cache | undefined, onBytes: (count: number) => void) {
  const response = await fetch(url, { cache: "no-store" });
  if (!response.ok) throw new Error(`${url} answered ${response.status}.`);
  const counter = new TransformStream<Uint8Array, Uint8Array>({
    transform(chunk, output) {
      onBytes(chunk.length);
      output.enqueue(chunk);
    },
  });
  const blob = await new Response(response.body?.pipeThrough(counter)).blob();
  // Without room in the cache the model still runs, and is downloaded again next time.
  await cache?.put(url, new Response(blob, { headers: { etag: version } })).catch(() => undefined);
  return blob;
}

async function atUrl(folder: string): Promise<Finder> {
  const cache = await caches.open(CACHE).catch(() => undefined);
  const wasLoadedBefore = Boolean(await cache?.match(`${folder}config.json`));
  return async (name) => {
    const url = folder + encodeURIComponent(name);
    const [kept, head] = await Promise.all([
      cache?.match(url),
      fetch(url, { method: "HEAD", cache: "no-store" }).catch(() => undefined),
    ]);
    if (kept && (!head?.ok || (versionOf(head) && versionOf(head) === versionOf(kept))))
      return held(await kept.blob(), true);
    if (!head && wasLoadedBefore) return undefined;
    if (!head) throw new Error(`${url} cannot be reached. Another site's server must allow this page, with CORS.`);
    if ([401, 403].includes(head.status) && NEEDED.includes(name)) {
      throw new Error(
        `${url} is private, gated or misspelt (${head.status}). A model that needs a login can be loaded from a folder.`,
      );
    }
    // Some hosts answer for a missing file with 403, and some with a page.
    if ([403, 404].includes(head.status) || (head.ok && head.headers.get("content-type")?.startsWith("text/html")))
      return undefined;
    if (!head.ok) throw new Error(`${url} answered ${head.status}.`);
    const size = Number(head.headers.get("content-length"));
    return { size, isCached: false, read: (onBytes) => download(url, versionOf(head), cache, onBytes) };
  };
}

function folderUrl(origin: string): string {
  const isOnHub = /^\w[\w.-]*\/\w[\w.-]*$/.test(origin);
  const url = new URL(isOnHub ? `${HUB}/${origin}/resolve/main` : origin, location.href);
  return url.origin + url.pathname.replace(/\/?$/, "/");
}

async function weightNames(index: Found | undefined): Promise<string[]> {
  if (!index) return ["model.safetensors"];
  const text = await (await index.read(() => undefined)).text();
  try {
    return [...new Set(Object.values((JSON.parse(text) as { weight_map: Record<string, string> }).weight_map))];
  } catch (error) {
    throw new Error(`${INDEX} is damaged.`, { cause: error });
  }
}

async function list(find: Finder): Promise<Map<string, Found>> {
  const files = new Map<string, Found>();
  const add = async (names: string[], isNeeded: boolean) => {
    const found = await Promise.all(names.map(find));
    names.forEach((name, index) => {
      if (found[index]) files.set(name, found[index]);
      else if (isNeeded) throw new Error(`There is no ${name} there. Weir reads checkpoints in safetensors format.`);
    });
  };
  await add(NEEDED, true);
  await add(OPTIONAL, false);
  await add(await weightNames(files.get(INDEX)), true);
  return files;
}

/** Each of the checkpoint's files, with its name: the config first, the weights last. */
export async function* readAll(origin: Origin, report: (progress: Progress) => void) {
  const files = await list(typeof origin === "string" ? await atUrl(folderUrl(origin)) : inFolder(origin));
  const sizes = [...files.values()].map(({ size }) => size);
  const progress = { doneBytes: 0, cachedBytes: 0, totalBytes: sizes.reduce((sum, size) => sum + size) };
  if (progress.totalBytes > MAX_TOTAL_BYTES || Math.max(...sizes) > MAX_FILE_BYTES) throw new Error(TOO_LARGE);
  for (const [name, file] of files) {
    const blob = await file.read((count) => {
      progress.doneBytes += count;
      progress.cachedBytes += file.isCached ? count : 0;
      progress.totalBytes = Math.max(progress.totalBytes, progress.doneBytes);
      report(progress);
    });
    yield [name, new Uint8Array(await blob.arrayBuffer())] as const;
  }
}
