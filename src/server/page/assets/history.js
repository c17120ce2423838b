// The list of kept chats: searching, opening, exporting and deleting them.

import { deleteAllChats, deleteChat, listChats, loadChat } from "./chat_store.js";
import { byId, element, showNotice } from "./dom.js";
import { messagesOf } from "./exchange.js";
import { sampling, systemMessages } from "./settings.js";

const MAX_LISTED = 200; // a search finds the others

const panel = byId("history");
const toggle = byId("open-history");
const search = byId("search");
const isBesideChat = matchMedia("(min-width: 64rem)");

let page; // { currentId(), open(id), leave() }
let summaries = [];

export function setUpHistory(callbacks) {
  page = callbacks;
  showPanel(isBesideChat.matches);
  isBesideChat.addEventListener("change", () => showPanel(isBesideChat.matches));
  toggle.addEventListener("click", () => showPanel(panel.hidden));
  search.addEventListener("input", drawList);
  byId("export-all").addEventListener("click", reporting(exportAll));
  byId("delete-all").addEventListener("click", reporting(deleteAll));
  window.addEventListener("focus", refreshHistory); // another tab may have added some
  refreshHistory();
}

// The page works on where the browser blocks storage, or has no room left.
export function reporting(action) {
  return (...values) => action(...values).catch((error) => showNotice(`this browser cannot keep chats: ${error?.message}`));
}

export const refreshHistory = reporting(async () => {
  const listed = await listChats();
  const revisions = (list) => list.map((summary) => summary.revision).join();
  // Drawing it anew between a press and a release would lose the click.
  const changed = revisions(listed) !== revisions(summaries) || !listed.length;
  summaries = listed;
  if (changed) drawList();
  markCurrent();
});

function showPanel(shown) {
  panel.hidden = !shown;
  toggle.ariaExpanded = shown;
}

function drawList() {
  const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
  const hasAll = (text) => words.every((word) => text.includes(word));
  const found = words.length ? summaries.filter(({ text }) => hasAll(text.toLowerCase())) : summaries;
  byId("chats").replaceChildren(...found.slice(0, MAX_LISTED).map(renderEntry));
  byId("no-chats").hidden = found.length > 0;
  byId("no-chats").textContent = summaries.length ? "No chat has those words." : "Chats are kept here, in this browser.";
  byId("export-all").disabled = byId("delete-all").disabled = !summaries.length;
  markCurrent();
}

function markCurrent() {
  for (const entry of byId("chats").children) entry.ariaCurrent = entry.dataset.id === page.currentId();
}

function renderEntry({ id, title, updated }) {
  const button = (text, properties, action) => {
    const node = element("button", [text], properties);
    node.addEventListener("click", reporting(action));
    return node;
  };
  const open = async () => {
    showPanel(isBesideChat.matches);
    await page.open(id);
  };
  const entry = element("li", [
    button(title, { className: "title", dir: "auto", title: new Date(updated).toLocaleString() }, open),
    button("↓", { title: "Export", ariaLabel: `Export: ${title}` }, async () => download(title, await exported(id))),
    button("×", { title: "Delete", ariaLabel: `Delete: ${title}` }, () => deleteOne(id, title)),
  ]);
  entry.dataset.id = id;
  return entry;
}

// In the format of the terminal's /save, so that /load goes on from it.
async function exported(id) {
  const { title, model, updated, exchanges } = await loadChat(id);
  const messages = [...systemMessages(), ...exchanges.flatMap((record) => messagesOf(record, { whole: true }))];
  return { format: "lanner-chat", version: 1, title, model, updated: new Date(updated), settings: sampling(), messages };
}

async function exportAll() {
  const chats = await Promise.all((await listChats()).map(({ id }) => exported(id)));
  download("lanner chats", { format: "lanner-chats", version: 1, chats });
}

function download(name, value) {
  const href = URL.createObjectURL(new Blob([JSON.stringify(value, null, 1)], { type: "application/json" }));
  element("a", [], { href, download: `${name.replace(/[^\p{L}\p{N}]+/gu, " ").trim() || "chat"}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

async function deleteOne(id, title) {
  if (!confirm(`Delete “${title}”?`)) return;
  if (id === page.currentId()) await page.leave();
  await deleteChat(id);
  await refreshHistory();
}

async function deleteAll() {
  if (!confirm("Delete all chats from this browser?")) return;
  await page.leave();
  await deleteAllChats();
  await refreshHistory();
}
