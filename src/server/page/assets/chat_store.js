// Chats, kept in the browser's IndexedDB. The database's version is that of their format.
//
//   summaries   { id, revision, title, updated, text }: what the list and its search need
//   chats       { id, model, exchanges }, where an exchange is the record of exchange.js

const VERSION = 1;
const STORES = ["summaries", "chats"];
const TITLE_CHARACTERS = 80;

let database = null;

function resultOf(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

async function open() {
  const request = indexedDB.open("lanner", VERSION);
  request.onupgradeneeded = () => STORES.forEach((name) => request.result.createObjectStore(name, { keyPath: "id" }));
  const opened = await resultOf(request);
  opened.onversionchange = () => opened.close(); // for a newer page, in another tab
  return opened;
}

// Gives `work` both stores, and returns its result once all that it wrote is kept.
async function transact(mode, work) {
  const transaction = (await (database ??= open())).transaction(STORES, mode);
  const ended = new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error);
  });
  const [result] = await Promise.all([work(...STORES.map((name) => transaction.objectStore(name))), ended]);
  return result;
}

// crypto.randomUUID is missing over plain HTTP.
export const newId = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

// The newest first.
export async function listChats() {
  const all = await transact("readonly", (summaries) => resultOf(summaries.getAll()));
  return all.sort((a, b) => b.updated - a.updated);
}

export function loadChat(id) {
  return transact("readonly", async (summaries, chats) => {
    const [summary, chat] = await Promise.all([resultOf(summaries.get(id)), resultOf(chats.get(id))]);
    return chat && { ...summary, ...chat };
  });
}

// `place` is the { id, revision } that the chat was loaded or last saved as, and is brought up to
// date. If another tab has changed that chat meanwhile, this one is kept beside it.
export function saveChat(place, model, exchanges) {
  return transact("readwrite", async (summaries, chats) => {
    const stored = await resultOf(summaries.get(place.id));
    if (stored && stored.revision !== place.revision) place.id = newId();
    place.revision = newId();
    const { id, revision } = place;
    const words = exchanges.flatMap(({ prompt, attachments, answer }) => [prompt, ...attachments.map((file) => file.name), answer]);
    const text = words.join("\n").trim();
    const title = text.slice(0, TITLE_CHARACTERS).split("\n")[0];
    summaries.put({ id, revision, title, updated: Date.now(), text });
    chats.put({ id, model, exchanges });
  });
}

export const deleteChat = (id) => transact("readwrite", (...stores) => stores.forEach((store) => store.delete(id)));
export const deleteAllChats = () => transact("readwrite", (...stores) => stores.forEach((store) => store.clear()));
