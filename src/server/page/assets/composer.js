// The message that is being written: its text, and the files that were chosen, pasted or dropped.

import { readAttachment, renderAttachment } from "./attachments.js";
import { byId, element, showNotice } from "./dom.js";

const input = byId("prompt");
const hasTouchKeyboard = matchMedia("(pointer: coarse)").matches;

let attachments = [];
let reading = Promise.resolve(); // files are read one at a time, so that they keep their order

// `send` is given { prompt, attachments }, and returns whether it took them. Nothing is sent
// before the promise `ready` settles.
export function setUpComposer(send, ready) {
  const submit = async (event) => {
    event.preventDefault();
    await Promise.all([ready, reading]);
    const prompt = input.value;
    if ((prompt.trim() || attachments.length) && send({ prompt, attachments })) setDraft("", []);
  };
  byId("composer").addEventListener("submit", submit);
  input.addEventListener("input", fitInput);
  input.addEventListener("keydown", (event) => {
    // Safari reports the Enter that ends an input method's composition only by this code.
    const composing = event.isComposing || event.keyCode === 229;
    if (event.key === "Enter" && !event.shiftKey && !composing && !hasTouchKeyboard) submit(event);
  });
  acceptFiles();
}

function acceptFiles() {
  const chooser = byId("files");
  byId("attach").addEventListener("click", () => chooser.click());
  chooser.addEventListener("change", () => {
    attach(chooser.files);
    chooser.value = "";
  });
  document.addEventListener("paste", (event) => {
    const { files, types } = event.clipboardData;
    // An office program copies text together with a picture of it.
    const isText = types.includes("text/plain") && types.includes("text/html");
    if (!files.length || isText || document.querySelector("dialog[open]")) return;
    event.preventDefault();
    attach(files);
  });
  for (const kind of ["dragover", "drop"]) {
    document.addEventListener(kind, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      if (kind === "drop") attach(event.dataTransfer.files);
    });
  }
}

function attach(files) {
  showNotice("");
  for (const file of files) {
    reading = reading
      .then(() => readAttachment(file))
      .then((attachment) => setDraft(input.value, [...attachments, attachment]))
      .catch((error) => showNotice(error.message));
  }
  focusInput();
}

// Puts a message back, ahead of what is being written.
export function restoreDraft(record) {
  setDraft([record.prompt, input.value].filter(Boolean).join("\n\n"), [...record.attachments, ...attachments]);
  input.focus();
}

export function focusInput() {
  if (!hasTouchKeyboard) input.focus(); // there, it would cover half of the reply
}

function setDraft(text, files) {
  if (input.value !== text) input.value = text;
  attachments = files;
  byId("attached").replaceChildren(...files.map(renderRemovable));
  fitInput();
}

function renderRemovable(attachment) {
  const remove = element("button", ["×"], { type: "button", ariaLabel: `Remove ${attachment.name}` });
  remove.addEventListener("click", () => {
    setDraft(input.value, attachments.filter((other) => other !== attachment));
    focusInput();
  });
  const node = renderAttachment(attachment);
  node.append(remove);
  return node;
}

function fitInput() {
  input.style.height = "auto";
  input.style.height = `${input.scrollHeight}px`;
}
