// Markdown as elements. Only marked's lexer is used, so no string is ever parsed as HTML: tags in the text
// stay text, and an image becomes a link, since fetching it would tell its host what a model wrote.

import { Lexer, type MarkedToken, type Token, type Tokens } from "marked";
import { type ComponentChildren, h } from "preact";
import { useMemo } from "preact/hooks";

const ENTITIES: Record<string, string> = { amp: "&", lt: "<", gt: ">", quot: '"', "#39": "'", nbsp: "\u00a0" };

const unescape = (text: string) =>
  text.replace(/&(amp|lt|gt|quot|#39|nbsp);/g, (_, name: string) => ENTITIES[name] ?? "");

const all = (tokens: Token[]) => tokens.map((token) => one(token as MarkedToken));

function link(href: string, label: ComponentChildren) {
  if (!/^(https?:\/\/|mailto:)/i.test(href)) return label;
  return (
    <a href={href} target="_blank" rel="noreferrer">
      {label}
    </a>
  );
}

function table({ header, rows }: Tokens.Table) {
  const cells = (row: Tokens.TableCell[]) =>
    row.map((cell) => h(cell.header ? "th" : "td", { style: { textAlign: cell.align ?? "" } }, all(cell.tokens)));
  return (
    <div class="scrolls">
      <table>
        <thead>{h("tr", null, cells(header))}</thead>
        <tbody>{rows.map((row) => h("tr", null, cells(row)))}</tbody>
      </table>
    </div>
  );
}

function one(token: MarkedToken): ComponentChildren {
  switch (token.type) {
    case "heading":
      // The page's own headings come first.
      return h(`h${Math.min(token.depth + 2, 6)}`, null, all(token.tokens));
    case "paragraph":
      return <p>{all(token.tokens)}</p>;
    case "blockquote":
    case "strong":
    case "em":
    case "del":
      return h(token.type, null, all(token.tokens));
    case "hr":
    case "br":
      return h(token.type, null);
    case "list":
      return token.ordered ? <ol start={Number(token.start)}>{all(token.items)}</ol> : <ul>{all(token.items)}</ul>;
    case "list_item":
      return <li>{all(token.tokens)}</li>;
    case "checkbox":
      return token.checked ? "☑ " : "☐ ";
    case "code":
      return h("pre", null, <code>{token.text}</code>);
    case "codespan":
      return <code>{token.text}</code>;
    case "table":
      return table(token);
    case "link":
      return link(token.href, all(token.tokens));
    case "image":
      return link(token.href, token.text || token.href);
    case "html":
      return token.block ? <p class="verbatim">{token.raw}</p> : token.raw;
    case "text":
      return token.tokens ? all(token.tokens) : unescape(token.text);
    case "escape":
      return token.text;
    case "space":
    case "def":
      return null;
  }
}

export function Markdown({ text }: { text: string }) {
  const elements = useMemo(() => {
    try {
      return all(Lexer.lex(text, { gfm: true, breaks: true }));
    } catch {
      // Nesting deep enough to exhaust the stack.
      return <p class="verbatim">{text}</p>;
    }
  }, [text]);
  return <div class="markdown">{elements}</div>;
}
