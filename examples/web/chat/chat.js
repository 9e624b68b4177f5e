import { Template } from "./jinja.js";
import { $, element, loadModel, reporting } from "./shell.js";
import { Tokenizer } from "./tokenizers.js";

const json = (name) => fetch(name).then((response) => response.json());
let messages = [], cached = [], answering = false, stopped = false;

function bubble(className, text) {
  return $("#log").appendChild(Object.assign(element("p", text), { className }));
}

/** Yields the most likely tokens after `prompt`. What the cache holds of it is not read again. */
async function* generate(model, prompt, { context, ends }) {
  if (prompt.length > context) throw new Error(`The chat has ${prompt.length} tokens, but the model holds ${context}. Start a new one.`);
  const chunk = Math.min(model.methods.get("forward").inputs[0].shape[1].max, 128);
  const known = prompt.findIndex((token, n) => token !== cached[n] || n === prompt.length - 1);
  cached = prompt.slice(0, known);
  for (let waiting = prompt.slice(known); !stopped && cached.length < context; ) {
    const piece = waiting.splice(0, chunk), positions = piece.map((_, n) => cached.length + n);
    const { output } = await model.run([{ data: piece, shape: [1, piece.length] }, { data: positions, shape: [piece.length] }]);
    cached.push(...piece);
    if (waiting.length) continue;
    const token = output.data.reduce((best, logit, n, logits) => (logit > logits[best] ? n : best), 0);
    if (ends.includes(token)) return;
    waiting = [token];
    yield token;
  }
}

async function answer(model, tokenizer, settings, content) {
  const turn = [...messages, { role: "user", content }], tokens = [];
  const text = new Template(settings.template).render({ ...settings.special, messages: turn, add_generation_prompt: true });
  bubble("user", content);
  const reply = bubble("assistant", "");
  let began;
  try {
    for await (const token of generate(model, tokenizer.encode(text, { add_special_tokens: false }).ids, settings)) {
      tokens.push(token);
      began ??= performance.now();
      // A character can take several tokens.
      reply.textContent = tokenizer.decode(tokens, { skip_special_tokens: true }).replace(/\ufffd+$/, "");
      reply.scrollIntoView({ block: "end" });
      if (tokens.length > 1) $("#time").textContent = `${((tokens.length - 1) * 1e3 / (performance.now() - began)).toFixed(1)} tokens/s`;
    }
    messages = [...turn, { role: "assistant", content: reply.textContent }];
  } finally {
    if (!tokens.length) reply.remove();
  }
}

reporting(async () => {
  const [model, vocabulary, settings] = await Promise.all([loadModel(), json("tokenizer.json"), json("chat.json")]);
  const tokenizer = new Tokenizer(vocabulary, settings.special);
  document.title = $("h1").textContent = `Chat with ${model.title}`;
  $("#send").disabled = $("#anew").disabled = false;
  $("#anew").onclick = () => {
    messages = [];
    $("#log").replaceChildren();
    $("#error").hidden = true;
  };
  $("#send").onclick = () => {
    stopped = answering;
  };
  $("form").onsubmit = async (event) => {
    event.preventDefault();
    const content = $("input").value.trim();
    if (answering || !content) return;
    $("input").value = "";
    $("#send").textContent = "Stop";
    answering = $("#anew").disabled = true;
    await reporting(() => answer(model, tokenizer, settings, content));
    answering = stopped = $("#anew").disabled = false;
    $("#send").textContent = "Send";
  };
});
