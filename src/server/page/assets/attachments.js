// The files of a message. Each is { name, image } with a data: URL, or { name, text }.

import { element } from "./dom.js";

const IMAGE_TYPES = ["image/jpeg", "image/png", "image/webp"];
const MAX_TEXT_BYTES = 4 << 20;
// Every turn sends all of a chat's images again, and a request may have 32 MiB.
const LARGE_IMAGE_BYTES = 3 << 20;
const LARGE_IMAGE_SIDE = 2560;

export async function readAttachment(file) {
  const { name, type } = file;
  if (IMAGE_TYPES.includes(type)) return { name, image: await readImage(file) };
  if (type.startsWith("image/") && type !== "image/svg+xml") {
    throw new Error(`${name} is of the type ${type}; convert it to JPEG, PNG or WebP`);
  }
  if (file.size > MAX_TEXT_BYTES) throw new Error(`${name} is too large; a text may have ${MAX_TEXT_BYTES >> 20} MiB`);
  const text = decodeText(new Uint8Array(await file.arrayBuffer()));
  if (text === null) throw new Error(`${name} is not UTF-8 text, nor a JPEG, PNG or WebP image`);
  return { name, text: text.replaceAll("\r\n", "\n") };
}

function decodeText(bytes) {
  const encoding = { "255,254": "utf-16le", "254,255": "utf-16be" }[bytes.subarray(0, 2).join()] ?? "utf-8";
  try {
    const text = new TextDecoder(encoding, { fatal: true }).decode(bytes);
    return text.includes("\0") || text.startsWith("%PDF-") ? null : text;
  } catch {
    return null;
  }
}

async function readImage(file) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} cannot be read as an image`);
  });
  const image = file.size > LARGE_IMAGE_BYTES ? shrink(bitmap) : await asDataUrl(file);
  bitmap.close();
  return image;
}

function asDataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

// By area, so that the text of a long screenshot stays legible.
function shrink(bitmap) {
  const scale = Math.min(1, LARGE_IMAGE_SIDE / Math.sqrt(bitmap.width * bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const canvas = element("canvas", [], { width, height });
  const brush = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  brush.fillRect(0, 0, width, height);
  brush.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.9);
}

// What the API takes: the images, then each text under its name, then what the user wrote.
export function contentOf({ prompt, attachments = [] }) {
  const texts = attachments.filter((file) => !file.image).map(quoted);
  const text = [...texts, prompt].filter(Boolean).join("\n\n");
  const images = attachments.filter((file) => file.image);
  if (!images.length) return text;
  const parts = images.map((file) => ({ type: "image_url", image_url: { url: file.image } }));
  return text ? [...parts, { type: "text", text }] : parts;
}

function quoted({ name, text }) {
  const longest = (text.match(/`+/g) ?? []).reduce((most, run) => Math.max(most, run.length), 2);
  const fence = "`".repeat(longest + 1);
  return `${name}:\n${fence}\n${text.replace(/\n$/, "")}\n${fence}`;
}

export function renderAttachment({ name, image }) {
  return element("li", [image ? element("img", [], { src: image, alt: name }) : element("span", [name])], { title: name });
}
