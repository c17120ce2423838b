// Formulas, typeset by KaTeX. One that it cannot read is shown as it was written.

import { element } from "./dom.js";

const MAX_KEPT = 500;
// A few macros can expand for ever, which would hang the tab.
const DEFINITION = /\\(?:[gex]?def|(?:future)?let|(?:new|renew|provide)command)(?![a-zA-Z])/;

// A reply is drawn again as it grows, and typesetting is the slow part of that.
const kept = new Map();

// `source` is the formula with its delimiters.
export function renderFormula(source, tex, displayMode) {
  if (!kept.has(source)) {
    if (kept.size >= MAX_KEPT) kept.clear();
    kept.set(source, typeset(tex, displayMode) ?? element("span", [source], { className: "tex" }));
  }
  return kept.get(source).cloneNode(true);
}

function typeset(tex, displayMode) {
  if (DEFINITION.test(tex)) return null;
  const node = element("span", [], { className: "formula", dir: "ltr" });
  try {
    katex.render(tex, node, { displayMode, strict: false, maxSize: 20 });
  } catch {
    return null;
  }
  // The page's policy ignores style attributes, such as the one that sizes a vector's arrow.
  for (const picture of node.querySelectorAll("svg[style]")) picture.style.cssText = picture.getAttribute("style");
  return node;
}
