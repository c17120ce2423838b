// The page builds nodes and never parses HTML, so no text can become markup. The server's
// Content-Security-Policy enforces that: assigning to innerHTML throws.

export const byId = (id) => document.getElementById(id);

// An error that belongs to no reply. An empty one removes it.
export function showNotice(text) {
  byId("notice").hidden = !text;
  byId("notice").textContent = text && `Error: ${text}`;
}

// `children` are nodes or strings.
export function element(tag, children = [], properties = {}) {
  const node = document.createElement(tag);
  for (const child of children) node.append(child);
  return Object.assign(node, properties); // last: with `dir` set, each append rereads the rest
}

// Keeps the children that have not changed, and with them any selection, focus and scrolling.
export function updateChildren(parent, children) {
  const old = [...parent.childNodes];
  children.forEach((child, i) => {
    if (!old[i]) parent.append(child);
    else if (!old[i].isEqualNode(child)) old[i].replaceWith(child);
  });
  for (const child of old.slice(children.length)) child.remove();
}

export function copyOnClick(button, text) {
  button.addEventListener("click", async () => {
    button.textContent = (await copy(text())) ? "Copied" : "Could not copy";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  });
  return button;
}

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text).then(() => true, () => false);
  // Plain HTTP from another machine has no clipboard API.
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill, { once: true });
  return document.execCommand("copy");
}
