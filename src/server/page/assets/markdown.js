// The blocks of Markdown, as models write it and while it is still unfinished. HTML stays text, and
// a line break stays a line break.

import { copyOnClick, element } from "./dom.js";
import { renderInline } from "./markdown_inline.js";
import { renderFormula } from "./math.js";

const MAX_DEPTH = 16; // of lists and quotes; deeper ones stay text
const MAX_COLUMNS = 64;
const MAX_FORMULA_LINES = 100;
const FENCE = /^( *)(`{3,}(?=[^`]*$)|~{3,})\s*(\S*)/;
const HEADING = /^ {0,3}(#{1,6}) (.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)([-*+]|\d{1,9}[.)])(?: {1,4}|$)/;

const isBlank = (line) => !line.trim();
const indentOf = (line) => line.search(/[^ ]|$/);
const dedent = (line, width) => line.slice(Math.min(width, indentOf(line)));

export function renderMarkdown(text) {
  return renderBlocks(text.split(/\r?\n/), 0);
}

// Each reader takes the lines and a block's first, and returns the block's node and its end.
function renderBlocks(lines, depth) {
  const blocks = [];
  for (let at = 0; at < lines.length; ) {
    if (isBlank(lines[at])) {
      at++;
      continue;
    }
    const [block, end] = (readerAt(lines, at, depth) ?? readParagraph)(lines, at, depth);
    blocks.push(block);
    at = end;
  }
  return blocks;
}

function readerAt(lines, at, depth) {
  const line = lines[at];
  if (FENCE.test(line)) return readCode;
  if (endOfFormula(lines, at)) return readFormula;
  if (HEADING.test(line)) return readHeading;
  if (RULE.test(line)) return () => [element("hr"), at + 1];
  if (depth < MAX_DEPTH && QUOTE.test(line)) return readQuote;
  if (depth < MAX_DEPTH && ITEM.test(line)) return readList;
  return startsTable(line, lines[at + 1] ?? "") ? readTable : null;
}

function endOfRun(lines, start, belongs) {
  let end = start;
  while (end < lines.length && belongs(lines[end], end)) end++;
  return end;
}

function readParagraph(lines, start, depth) {
  const end = endOfRun(lines, start + 1, (line, at) => !isBlank(line) && !readerAt(lines, at, depth));
  const text = lines.slice(start, end).map((line) => line.trim()).join("\n");
  return [element("p", renderInline(text), { dir: "auto" }), end];
}

function readHeading(lines, start) {
  const [, hashes, text] = lines[start].match(HEADING);
  return [element(`h${hashes.length}`, renderInline(text.replace(/ #+ *$/, "").trim())), start + 1];
}

function readCode(lines, start) {
  const [, indent, fence, language] = lines[start].match(FENCE);
  const closes = (line) =>
    indentOf(line) < indent.length + 4 && line.trim().startsWith(fence) && /^[`~]+$/.test(line.trim());
  const end = endOfRun(lines, start + 1, (line) => !closes(line));
  const code = lines.slice(start + 1, end).map((line) => dedent(line, indent.length)).join("\n");
  const copy = copyOnClick(element("button", ["Copy"]), () => code);
  const bar = element("div", [element("span", [language]), copy]);
  const body = element("pre", [element("code", [code])], { tabIndex: 0 });
  return [element("div", [bar, body], { className: "code" }), end + 1];
}

// The end of a formula of several lines, which could otherwise pass for lists or headings. 0 if
// none starts here.
function endOfFormula(lines, start) {
  const first = lines[start].trimStart();
  const close = { $$: "$$", "\\[": "\\]" }[first.slice(0, 2)];
  if (!close || first.includes(close, 2)) return 0;
  const last = endOfRun(lines, start + 1, (line, at) => at < start + MAX_FORMULA_LINES && !line.includes(close));
  return lines[last]?.trimEnd().endsWith(close) ? last + 1 : 0;
}

function readFormula(lines, start) {
  const end = endOfFormula(lines, start);
  const source = lines.slice(start, end).join("\n").trim();
  return [element("p", [renderFormula(source, source.slice(2, -2), true)]), end];
}

function readQuote(lines, start, depth) {
  const end = endOfRun(lines, start, (line) => QUOTE.test(line));
  const inner = lines.slice(start, end).map((line) => line.replace(QUOTE, ""));
  return [element("blockquote", renderBlocks(inner, depth + 1)), end];
}

function readList(lines, start, depth) {
  const first = lines[start].match(ITEM)[2];
  const itemAt = (at) => {
    const item = at < lines.length && !RULE.test(lines[at]) && lines[at].match(ITEM);
    return item && item[2].at(-1) === first.at(-1) ? item : null;
  };
  const items = [];
  let end = start;
  for (let item; (item = itemAt(end)); ) {
    const [marker, indent] = item;
    const top = end;
    // Models indent by two under "1. ", which CommonMark would not count.
    end = endOfRun(lines, top + 1, (line) => isBlank(line) || indentOf(line) >= indent.length + 2);
    const rest = lines.slice(top + 1, end).map((line) => dedent(line, marker.length));
    items.push(element("li", renderBlocks([lines[top].slice(marker.length), ...rest], depth + 1)));
  }
  const number = parseInt(first);
  return [isNaN(number) ? element("ul", items) : element("ol", items, { start: number }), end];
}

function cellsOf(line) {
  const cells = line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
  return cells.map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function startsTable(head, rule) {
  if (!head.includes("|") || !rule.includes("|")) return false;
  const dashes = cellsOf(rule);
  const fits = dashes.length <= MAX_COLUMNS && dashes.length === cellsOf(head).length;
  return fits && dashes.every((cell) => /^:?-+:?$/.test(cell));
}

function readTable(lines, start) {
  const alignment = (dashes) => (!dashes.endsWith(":") ? "" : dashes[0] === ":" ? "center" : "right");
  const columns = cellsOf(lines[start + 1]).map(alignment);
  const row = (line, tag) => {
    const cells = cellsOf(line);
    const cell = (className, i) => element(tag, renderInline(cells[i] ?? ""), { className });
    return element("tr", columns.map(cell));
  };
  const end = endOfRun(lines, start + 2, (line) => line.includes("|"));
  const head = element("thead", [row(lines[start], "th")]);
  const body = element("tbody", lines.slice(start + 2, end).map((line) => row(line, "td")));
  return [element("div", [element("table", [head, body])], { className: "table", tabIndex: 0 }), end];
}
