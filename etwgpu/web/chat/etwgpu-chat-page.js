// The chat page. All text goes in as text, and never as markup.

import { loadChat } from "./etwgpu-chat.js";
import { $, element, loadModel, reporting } from "./etwgpu-shell.js";

const NOTICES = {
  context: "The model's context is full, so the reply ends here. Start a new chat to go on.",
  length: "The reply ends here, at the most tokens that the settings allow.",
  stopped: "Stopped.",
};
const log = $("#log"), box = $("textarea");
let messages = [], answering = null;

function bubble(className, text) {
  return log.appendChild(Object.assign(element("p", text), { className }));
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

async function answer(chat, content, signal) {
  const { system, ...options } = settings(), turn = [...messages, { role: "user", content }];
  // This throws if the message does not fit, which then stays in the box.
  const reply = chat.generate(system ? [{ role: "system", content: system }, ...turn] : turn, { ...options, signal });
  box.value = "";
  fitBox();
  bubble("user", content);
  const shown = bubble("assistant", "");
  log.scrollTop = log.scrollHeight;
  try {
    for await (const piece of reply) {
      following(() => shown.append(piece));
      if (reply.tokensPerSecond) $("#time").textContent = `${reply.tokensPerSecond.toFixed(1)} tokens/s`;
    }
  } finally {
    messages = [...turn, { role: "assistant", content: reply.text }];
    if (!reply.text) shown.remove();
  }
  if (NOTICES[reply.finish]) following(() => bubble("notice", NOTICES[reply.finish]));
}

function showBusy() {
  $("#send").disabled = $("#anew").disabled = Boolean(answering);
  $("#stop").disabled = !answering;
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
  document.title = $("h1").textContent = `Chat with ${chat.title}`;
  $("#form").onsubmit = async (event) => {
    event.preventDefault();
    const content = box.value.trim();
    if (answering || !content) return;
    answering = new AbortController();
    showBusy();
    await reporting(() => answer(chat, content, answering.signal));
    answering = null;
    showBusy();
  };
  showBusy();
});
