// A message and the model's reply to it: receiving the reply, and showing both.

import { contentOf, renderAttachment } from "./attachments.js";
import { streamChat } from "./client.js";
import { copyOnClick, updateChildren } from "./dom.js";
import { renderMarkdown } from "./markdown.js";

const ENDINGS = { length: "cut off at the token limit", stopped: "stopped" };
const MIN_TIMED_SECONDS = 0.1;

// Without an answer there is no turn, since many templates refuse two user messages in a row.
// `whole` is for an export, which leaves nothing out.
export function messagesOf(record, { whole = false } = {}) {
  const question = { role: "user", content: contentOf(record) };
  const reply = { role: "assistant", content: record.answer };
  if (whole && record.reasoning) reply.reasoning_content = record.reasoning;
  if (record.answer || reply.reasoning_content) return [question, reply];
  return whole ? [question] : [];
}

export class Exchange {
  #busy = false;
  #drawnReasoning = "";

  // `record` is plain data, which can be saved and given back.
  constructor(record) {
    this.record = { attachments: [], reasoning: "", answer: "", error: "", ending: "", tokens: 0, rate: 0, ...record };
    this.node = document.getElementById("exchange").content.firstElementChild.cloneNode(true);
    this.part("prompt").textContent = record.prompt;
    this.part("prompt").hidden = !record.prompt.trim();
    this.part("attachments").append(...this.record.attachments.map(renderAttachment));
    copyOnClick(this.part("copy"), () => this.record.answer);
    this.draw();
  }

  part(name) {
    return this.node.querySelector(`.${name}`);
  }

  async receive(request, signal, changed) {
    const record = this.record;
    const sent = performance.now();
    let first;
    this.#busy = true;
    changed();
    try {
      for await (const { choices: [choice], usage } of streamChat(request, signal)) {
        const { content = "", reasoning = "" } = choice?.delta ?? {};
        record.ending = choice?.finish_reason ?? record.ending;
        if (!content && !reasoning && !usage) continue;
        record.answer += content;
        record.reasoning += reasoning;
        // A chunk is nearly always one token, and the last has the server's own count.
        record.tokens = usage?.completion_tokens ?? record.tokens + 1;
        const now = performance.now();
        first ??= now;
        // The wait for the first token is left out, unless the rest came too fast to time.
        const seconds = (now - first) / 1000;
        if (seconds >= MIN_TIMED_SECONDS) record.rate = (record.tokens - 1) / seconds;
        else if (usage) record.rate = record.tokens / ((now - sent) / 1000);
        changed();
      }
    } catch (error) {
      if (signal.aborted) record.ending = "stopped";
      else record.error = error.message;
    }
    this.#busy = false;
    changed();
  }

  draw() {
    const { reasoning, answer, error } = this.record;
    this.node.setAttribute("aria-busy", this.#busy);
    this.#drawReasoning(reasoning, this.#busy && !answer);
    updateChildren(this.part("answer"), renderMarkdown(answer));
    this.part("error").hidden = !error;
    this.part("error").textContent = error && `Error: ${error}`;
    this.part("copy").hidden = !answer;
    this.part("statistics").textContent = this.#statistics();
  }

  // It opens and folds by itself just once each, so that the reader's own choice lasts.
  #drawReasoning(text, thinking) {
    if (!text) return;
    const details = this.part("reasoning");
    const [summary, body] = details.children;
    const title = thinking ? "Thinking…" : "Reasoning";
    if (summary.textContent !== title) details.open = !this.record.answer;
    summary.textContent = title;
    details.hidden = false;
    if (text !== this.#drawnReasoning) updateChildren(body, renderMarkdown(text));
    this.#drawnReasoning = text;
  }

  #statistics() {
    const { tokens, rate, ending } = this.record;
    const speed = rate.toLocaleString("en", { maximumFractionDigits: rate < 100 ? 1 : 0 });
    const count = `${tokens.toLocaleString("en")} ${tokens === 1 ? "token" : "tokens"}`;
    return [rate && `${speed} tokens/s`, tokens && count, ENDINGS[ending]].filter(Boolean).join(" · ");
  }
}
