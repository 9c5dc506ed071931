// Usage: node bundle.js console|engine [FOLDER]
// Bundles one page, by default where it belongs: the console into the crate, the engine into dist/.

import { readFileSync, readdirSync, writeFileSync } from "node:fs";
import { join, resolve } from "node:path";

import { build } from "esbuild";

const PAGES = {
  // A module's request carries an origin, which the server refuses behind a proxy that changes `Host`.
  console: { outdir: "../src/api/console", format: "iife", entryPoints: { console: "src/console/main.tsx" } },
  engine: {
    outdir: "dist",
    format: "esm",
    entryPoints: { engine: "src/engine/main.tsx", worker: "src/engine/worker.ts" },
    external: ["./dist/weir.js"],
  },
};

/** The licences of the packages in a bundle, which must travel with it. */
function licences(inputs) {
  const packages = new Set(Object.keys(inputs).flatMap((input) => /^node_modules\/[^/]+/.exec(input) ?? []));
  const texts = [...packages].sort().map((folder) => {
    const file = readdirSync(folder).find((name) => /^licen[cs]e/i.test(name));
    return `${folder.replace("node_modules/", "")}\n\n${readFileSync(join(folder, file), "utf8").trim()}`;
  });
  return `\n/*! Bundled packages\n\n${texts.join("\n\n---\n\n").replaceAll("*/", "* /").replaceAll("\r", "")}\n*/\n`;
}

const [name, folder] = process.argv.slice(2);
if (!Object.hasOwn(PAGES, name)) throw new Error("usage: node bundle.js console|engine [FOLDER]");
const elsewhere = folder && resolve(folder);
process.chdir(import.meta.dirname);

const { entryPoints, outdir, ...options } = PAGES[name];
const { metafile } = await build({
  ...options,
  absWorkingDir: import.meta.dirname,
  entryPoints: { ...entryPoints, index: `src/${name}/index.html` },
  outdir: elsewhere ?? outdir,
  loader: { ".html": "copy" },
  bundle: true,
  minify: true,
  metafile: true,
  legalComments: "none",
  banner: { js: "// Generated from web-demo/src by web-demo/bundle.js." },
});
for (const [file, { inputs }] of Object.entries(metafile.outputs)) {
  if (file.endsWith(".js")) writeFileSync(file, licences(inputs), { flag: "a" });
}
