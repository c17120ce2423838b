// The models that can chat, and which of them answers.

import { fetchModels } from "./client.js";
import { byId, element } from "./dom.js";
import { load, save } from "./storage.js";

const picker = byId("picker");
let models = [];
let wanted = load("localStorage", "model");

picker.addEventListener("change", () => {
  save("localStorage", "model", picker.value);
  chooseModel(picker.value);
});

export const hasModels = () => models.length > 0;

export async function listModels() {
  try {
    models = (await fetchModels()).filter(({ task = "generate" }) => task === "generate");
    if (!hasModels()) throw new Error("this server has no model that can chat");
    picker.replaceChildren(...models.map(({ id }) => element("option", [id], { value: id })));
    picker.hidden = models.length === 1;
    byId("model").hidden = !picker.hidden;
    chooseModel(wanted);
  } catch (error) {
    byId("about").textContent = `Error: ${error.message}`;
  }
}

// If the server no longer has it, one that is already loaded answers soonest.
export function chooseModel(name) {
  wanted = name ?? wanted;
  if (!hasModels()) return;
  const { id, max_model_len: context } =
    models.find((model) => model.id === wanted) ?? models.find((model) => model.loaded) ?? models[0];
  picker.value = id;
  document.title = `${id} · lanner`;
  byId("model").textContent = id;
  byId("about").textContent = context ? `${id}, with a context of ${context.toLocaleString("en")} tokens` : id;
}

// Undefined where there is no choice.
export function chosenModel() {
  return models.length > 1 ? picker.value : undefined;
}
