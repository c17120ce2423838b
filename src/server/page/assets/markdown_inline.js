// The Markdown within a line: code, formulas, emphasis and links.

import { element } from "./dom.js";
import { renderFormula } from "./math.js";

const MAX_OPEN_MARKS = 16;
const TOKEN = new RegExp(
  [
    /(?<display>\$\$[^`]{1,2000}?\$\$|\\\[[^`]{1,2000}?\\\])/,
    /\\\((?<inline>[^`]{1,1000}?)\\\)/,
    // Prices and shell variables stay text: "$5 or $6", "$HOME/$USER".
    /(?<![\w$])\$(?![\s$])(?<dollars>(?:\\.|[^\\$`\n]){1,500})(?<!\s)\$(?![\w$({])/,
    /\\(?<escaped>[!-\/:-@\[-`{-~])/,
    /(?<ticks>`+)(?!`)(?:(?<code>[^]*?[^`])\k<ticks>(?!`))?/,
    /!?\[(?<label>[^\[\]]*)\]\((?<target>(?:[^\s()]|\([^\s()]*\)){0,2048})(?: "[^"\n]*")?\)/,
    /<(?<bracketed>https?:\/\/[^\s<>]+)>/,
    /\b(?<bare>https?:\/\/(?:[^\s<>()`"]|\([^\s<>()]*\)){0,2048}(?:[\w\/=#](?<!_)|\([^\s<>()]*\)))/,
    /(?<mark>\*+|_+|~+)/,
    /\n/,
  ].map((pattern) => pattern.source).join("|"),
  "g",
);

// A list of nodes and strings.
export function renderInline(text, { inLink = false } = {}) {
  const nodes = [];
  const openMarks = [];
  let done = 0;
  for (const match of text.matchAll(TOKEN)) {
    const { display, inline, dollars, escaped, code, label, target, bracketed, bare, mark } = match.groups;
    const address = bracketed ?? bare;
    nodes.push(text.slice(done, match.index));
    done = match.index + match[0].length;
    if (mark) addMark(mark, text[match.index - 1] ?? " ", text[done] ?? " ", nodes, openMarks);
    else if (display) nodes.push(renderFormula(display, display.slice(2, -2), true));
    else if (inline ?? dollars) nodes.push(renderFormula(match[0], inline ?? dollars, false));
    else if (code) nodes.push(element("code", [code.replaceAll("\n", " ").replace(/^ (.+) $/, "$1")]));
    else if (target) nodes.push(link(target, renderInline(label || target, { inLink: true })) ?? match[0]);
    else if (address && !inLink) nodes.push(link(address, [address]));
    else if (match[0] === "\n") nodes.push(element("br"));
    else nodes.push(escaped ?? match[0]);
  }
  nodes.push(text.slice(done));
  return nodes.filter((node) => node !== "");
}

// An image becomes a link too: fetching it could carry the conversation off in its address.
function link(href, children) {
  if (!/^(https?:\/\/|mailto:)/i.test(href)) return null;
  return element("a", children, { href, title: href, target: "_blank", rel: "noopener noreferrer" });
}

// A mark stays in `nodes` as text until a later one closes it.
function addMark(mark, before, after, nodes, openMarks) {
  const symbol = mark[0];
  const isWord = (character) => /[^\s\p{P}\p{S}]/u.test(character);
  // Names and arithmetic are commoner than emphasis within a word: snake_case, 2*3*4.
  const within = symbol === "_" ? isWord(before) && isWord(after) : /\d\d/.test(before + after);
  if (within || (symbol === "~" ? mark.length !== 2 : mark.length > 3)) return nodes.push(mark);

  const opens = /\S/.test(after) && (isWord(after) || !isWord(before));
  const closes = /\S/.test(before) && (isWord(before) || !isWord(after) || mark.length > 1);
  // Between two words, a single mark does not close a double one.
  const fits = (at) => nodes[at][0] === symbol && !(opens && nodes[at].length + mark.length === 3);
  while (closes && mark) {
    const found = openMarks.findLastIndex(fits);
    if (found < 0) break;
    const at = openMarks[found];
    const width = Math.min(2, nodes[at].length, mark.length);
    const tag = symbol === "~" ? "s" : width === 2 ? "strong" : "em";
    nodes.push(element(tag, nodes.splice(at + 1)));
    nodes[at] = nodes[at].slice(width);
    mark = mark.slice(width);
    openMarks.length = nodes[at] ? found + 1 : found;
  }
  if (opens && mark) openMarks.push(nodes.length);
  if (openMarks.length > MAX_OPEN_MARKS) openMarks.shift();
  nodes.push(mark);
}
