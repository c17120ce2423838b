// Calls to the server. Paths are relative, so that a proxy may put the page under a prefix.

import { load, save } from "./storage.js";

let key = load("sessionStorage", "key") ?? "";

export async function fetchModels() {
  return (await (await call("v1/models")).json()).data;
}

// Yields each chunk of a streamed chat completion.
export async function* streamChat(request, signal) {
  const body = JSON.stringify({ ...request, stream: true, stream_options: { include_usage: true } });
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let piece; (piece = (await reader.read().catch(() => ({}))).value); ) {
    const lines = (unfinished + piece).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("the connection closed before the answer was complete");
}

// Asks for the key for as long as the server refuses it and the user offers another.
async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json", ...(key && { "x-api-key": key }) };
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Error("the server cannot be reached");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    if (await askForKey()) return call(path, options);
    throw new Error("this server needs a key");
  }
  const body = await response.json().catch(() => null); // a proxy's errors are not JSON
  throw new Error(body?.error?.message ?? `the server answered with status ${response.status}`);
}

async function askForKey() {
  const dialog = document.getElementById("key");
  const form = dialog.querySelector("form");
  document.getElementById("wrong-key").hidden = !key;
  form.reset();
  dialog.returnValue = "";
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  if (dialog.returnValue !== "given") return false;
  key = form.elements.key.value.trim();
  save("sessionStorage", "key", key);
  return true;
}
