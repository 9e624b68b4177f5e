// The chat page. All text goes in as text, and never as markup.

import { loadChat } from "./etwgpu-chat.js";
import { $, element, loadModel, reporting } from "./etwgpu-shell.js";

const NOTICES = {
  context: "The model's context is full, so the reply ends here. Start a new chat to go on.",
  length: "The reply ends here, at the most tokens that the settings allow.",
  stopped: "Stopped.",
};
const log = $("#log"), box = $("textarea");
// The images for the next message: each a `picture` for the model, and its `view`.
const attached = new Set();
let messages = [], answering = null;

function bubble(className, ...contents) {
  return log.appendChild(Object.assign(element("p", ...contents), { className }));
}

/** The log follows a change, unless the reader has scrolled up. */
function following(change) {
  const wasAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 8;
  change();
  if (wasAtEnd) log.scrollTop = log.scrollHeight;
}

function fitBox() {
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight + 2}px`;
}

function settings() {
  const fields = [...document.querySelectorAll("#settings input")].filter(({ value }) => value !== "");
  return Object.fromEntries(fields.map(({ name, type, value }) => [name, type === "number" ? Number(value) : value]));
}

async function show(reply) {
  const shown = bubble("assistant", "");
  log.scrollTop = log.scrollHeight;
  try {
    for await (const piece of reply) {
      following(() => shown.append(piece));
      if (reply.tokensPerSecond) $("#time").textContent = `${reply.tokensPerSecond.toFixed(1)} tokens/s`;
    }
  } finally {
    if (!reply.text) shown.remove();
  }
  const notice = NOTICES[reply.finish] ?? (reply.text ? null : "The model gave no text.");
  if (notice) following(() => bubble("notice", notice));
}

async function answer(chat, content, signal) {
  const { system, ...options } = settings(), images = [...attached];
  const turn = [...messages, { role: "user", content, images: images.map(({ picture }) => picture) }];
  // This throws if the message does not fit, which then stays in the box.
  const reply = chat.generate(system ? [{ role: "system", content: system }, ...turn] : turn, { ...options, signal });
  box.value = "";
  fitBox();
  attached.clear();
  $("#attached").replaceChildren();
  bubble("user", ...images.map(({ view }) => view), content);
  await show(reply).finally(() => {
    if (chat.converses) messages = [...turn, { role: "assistant", content: reply.text }];
  });
}

async function transcribe(chat, files, signal) {
  for (const file of files) {
    if (signal.aborted) return;
    const transcript = chat.transcribe(file, { ...settings(), signal });
    bubble("user", file.name);
    await show(transcript);
  }
}

async function attach(chat, files) {
  for (const file of files) {
    const picture = await chat.image(file), view = Object.assign(element("img"), { src: URL.createObjectURL(file), alt: file.name });
    await view.decode();
    const entry = { picture, view }, remove = Object.assign(element("button", view), { title: "Remove this image" });
    remove.onclick = () => {
      attached.delete(entry);
      remove.remove();
    };
    attached.add(entry);
    $("#attached").append(remove);
  }
}

function showBusy() {
  $("#send").disabled = $("#anew").disabled = $("#attach").disabled = Boolean(answering);
  $("#stop").disabled = !answering;
}

/** Runs `work` with a signal, unless other work runs. */
async function alone(work) {
  if (answering) return;
  answering = new AbortController();
  showBusy();
  await reporting(() => work(answering.signal));
  answering = null;
  showBusy();
}

/** Files come by the button, by a drop or from the clipboard. */
function acceptFiles(chat) {
  const take = (files) => alone((signal) => (chat.takesAudio ? transcribe : attach)(chat, [...files], signal));
  const chooser = Object.assign($("#files"), { multiple: true, accept: chat.takesAudio ? "audio/*,video/*" : "image/*" });
  $("#attach").hidden = false;
  $("#attach").onclick = () => chooser.click();
  chooser.onchange = () => {
    take(chooser.files);
    chooser.value = "";
  };
  document.ondragover = (event) => event.preventDefault();
  document.ondrop = document.onpaste = (event) => {
    const { files } = event.dataTransfer ?? event.clipboardData;
    if (!files.length) return;
    event.preventDefault();
    take(files);
  };
  if (!chat.takesAudio) return;
  Object.assign($("#attach"), { textContent: "Choose audio, or drop it here", ariaLabel: null, style: "flex: 1" });
  box.hidden = $("#send").hidden = true;
  $("[name=language]").parentElement.hidden = false;
}

box.oninput = fitBox;
box.onkeydown = (event) => {
  // A phone has no Shift for a new line, so there Enter makes one.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches) return;
  event.preventDefault();
  $("#send").click();
};
$("#more").onclick = () => {
  $("#settings").hidden = !$("#settings").hidden;
  $("#more").ariaExpanded = !$("#settings").hidden;
};
$("#stop").onclick = () => answering?.abort();
$("#anew").onclick = () => {
  messages = [];
  log.replaceChildren();
  $("#error").hidden = true;
  box.focus();
};

reporting(async () => {
  const chat = await loadModel(loadChat);
  document.title = $("h1").textContent = chat.converses ? `Chat with ${chat.title}` : chat.title;
  $("[name=system]").parentElement.hidden = !chat.converses;
  if (chat.takesImages || chat.takesAudio) acceptFiles(chat);
  $("#form").onsubmit = (event) => {
    event.preventDefault();
    const content = box.value.trim();
    if (content || attached.size) alone((signal) => answer(chat, content, signal));
  };
  showBusy();
});
