// The conversation, and the controls that change it.

import { contentOf } from "./attachments.js";
import { loadChat, newId, saveChat } from "./chat_store.js";
import { focusInput, restoreDraft, setUpComposer } from "./composer.js";
import { byId, showNotice } from "./dom.js";
import { Exchange, messagesOf } from "./exchange.js";
import { refreshHistory, reporting, setUpHistory } from "./history.js";
import { chooseModel, chosenModel, hasModels, listModels } from "./models.js";
import { sampling, setUpSettings, systemMessages } from "./settings.js";
import { load, save } from "./storage.js";

const FOLLOW_PIXELS = 40; // a reader who scrolls this near the end is kept there
const KEEP_MILLISECONDS = 2000; // of a reply, a tab that closes loses at most this much

const scroller = byId("scroller");

const exchanges = [];
let place = { id: newId() }; // of this chat in the store
let generation = null; // the AbortController of the reply that is coming
let replied = Promise.resolve(); // settles once that reply has ended and is kept

function add(record) {
  const exchange = new Exchange(record);
  exchange.part("regenerate").addEventListener("click", () => {
    const { prompt, attachments } = removeLast();
    send({ prompt, attachments });
  });
  exchange.part("edit").addEventListener("click", () => restoreDraft(removeLast()));
  exchanges.push(exchange);
  byId("conversation").append(exchange.node);
  return exchange;
}

// Returns its record. The store keeps it until another message takes its place.
function removeLast() {
  const exchange = exchanges.pop();
  exchange.node.remove();
  return exchange.record;
}

function send(message) {
  if (generation) return false;
  replied = ask(message);
  return true;
}

async function ask(message) {
  const history = exchanges.flatMap((exchange) => messagesOf(exchange.record));
  const messages = [...systemMessages(), ...history, { role: "user", content: contentOf(message) }];
  const exchange = add(message);
  scroller.scrollTop = scroller.scrollHeight;
  showNotice("");
  setGeneration(new AbortController());
  keep();
  const keeping = setInterval(keep, KEEP_MILLISECONDS);
  await exchange.receive({ model: chosenModel(), ...sampling(), messages }, generation.signal, drawSoon(exchange));
  clearInterval(keeping);
  const kept = keep();
  setGeneration(null);
  if (!hasModels() && exchange.record.tokens) listModels(); // the key came late
  byId("announcement").textContent = exchange.record.answer;
  await kept;
}

const keep = reporting(async () => {
  await saveChat(place, chosenModel(), exchanges.map((exchange) => exchange.record));
  save("sessionStorage", "chat", place.id);
  await refreshHistory();
});

// A function that draws at most once a frame, however fast the tokens come.
function drawSoon(exchange) {
  let frame = null;
  let following = true;
  let lastTop = scroller.scrollTop;
  const draw = () => {
    frame = null;
    const below = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;
    if (scroller.scrollTop < lastTop && below > 1) following = false;
    if (scroller.scrollTop > lastTop && below < FOLLOW_PIXELS) following = true;
    exchange.draw();
    if (following) scroller.scrollTop = scroller.scrollHeight;
    lastTop = scroller.scrollTop;
  };
  return () => (frame ??= requestAnimationFrame(draw));
}

function setGeneration(controller) {
  generation = controller;
  // The focus must not be lost with a button that goes away.
  const focused = document.activeElement;
  if (focused === document.body || byId("composer").contains(focused)) focusInput();
  byId("send").hidden = Boolean(generation);
  byId("stop").hidden = !generation;
}

// Shows a chat of the store, or with none an empty one.
async function show(id) {
  generation?.abort();
  await replied;
  const chat = id && (await loadChat(id));
  while (exchanges.length) removeLast();
  place = { id: chat?.id ?? newId(), revision: chat?.revision };
  save("sessionStorage", "chat", chat?.id ?? null);
  for (const record of chat?.exchanges ?? []) add(record);
  chooseModel(chat?.model);
  scroller.scrollTop = scroller.scrollHeight;
  focusInput();
  await refreshHistory();
}

// Before there was a store, a tab kept its one conversation by itself.
function adoptTabsConversation() {
  const records = load("sessionStorage", "conversation") ?? [];
  records.forEach(add);
  save("sessionStorage", "conversation", null);
  if (records.length) keep();
}

byId("stop").addEventListener("click", () => generation?.abort());
byId("new-chat").addEventListener("click", () => show());
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !document.querySelector("dialog[open]")) generation?.abort();
});

setUpSettings();
setUpHistory({ currentId: () => place.id, open: show, leave: () => show() });
listModels();
// A message that is sent meanwhile waits, since it belongs after the chat that is being read.
const shown = load("sessionStorage", "chat");
setUpComposer(send, shown ? reporting(show)(shown) : adoptTabsConversation());
