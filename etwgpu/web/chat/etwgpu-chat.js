// Generates text with a language model's site. Its types are in etwgpu-chat.d.ts.

import { load } from "./etwgpu.js";
import { Decoder, checked, tensor } from "./etwgpu-chat-decoder.js";
import { Picture, promptWith } from "./etwgpu-chat-images.js";
import { transcription } from "./etwgpu-chat-speech.js";

async function library(model, name) {
  const url = URL.createObjectURL(new Blob([await model.file(name)], { type: "text/javascript" }));
  return import(url).finally(() => URL.revokeObjectURL(url));
}

/** A function from each token to its text. That may depend on the token before, and a character can take several. */
function textStream(tokenizer) {
  const decoded = (ids) => (ids.length ? tokenizer.decode(ids, { skip_special_tokens: true, clean_up_tokenization_spaces: false }) : "");
  let shown = [], waiting = [];
  return (token) => {
    waiting.push(token);
    const piece = decoded([...shown, ...waiting]).slice(decoded(shown).length);
    if (!piece || piece.endsWith("\ufffd")) return "";
    [shown, waiting] = [waiting, []];
    return piece;
  };
}

function messagesOf(given, rules) {
  const messages = typeof given === "string" ? [{ role: "user", content: given }] : given;
  if (!Array.isArray(messages) || !messages.every((message) => typeof message?.content === "string")) {
    throw new TypeError("The prompt must be a string, or messages like { role, content } whose content is a string.");
  }
  if (!messages.flatMap(({ images }) => images ?? []).every((image) => image instanceof Picture && image.rules === rules)) {
    throw new TypeError(rules ? "A message's images must come from this chat's image()." : "This model takes no images.");
  }
  return messages;
}

export async function loadChat(url, options) {
  const model = await load(url, options);
  let tokenizer, template;
  try {
    if (!model.chat) throw new Error("This site is not a language model's. Run `etwgpu web` on a folder of `etwgpu export`.");
    const [{ Tokenizer }, { Template }, vocabulary] = await Promise.all([
      library(model, "tokenizers"), library(model, "jinja"), model.file("vocabulary"),
    ]);
    tokenizer = new Tokenizer(JSON.parse(new TextDecoder().decode(vocabulary)), model.chat.special);
    template = model.chat.template && new Template(model.chat.template);
  } catch (error) {
    model.dispose();
    throw error;
  }
  const decoder = new Decoder(model), { context, special, hasParts, starts, speech, images: imageRules } = model.chat;
  const encode = (text) => tokenizer.encode(text, { add_special_tokens: !template }).ids;
  let turn = Promise.resolve();

  function render(messages) {
    if (!template) return messages.map(({ content }) => content).join("");
    const inParts = ({ images, content, ...rest }) =>
      ({ ...rest, content: [...(images ?? []).map(() => ({ type: "image" })), { type: "text", text: content }] });
    return template.render({ ...special, messages: hasParts ? messages.map(inParts) : messages, add_generation_prompt: true });
  }

  function promptOf(messages) {
    const text = render(messages), images = messages.flatMap((message) => message.images ?? []);
    const prompt = images.length ? promptWith(images, text, encode) : { tokens: encode(text) }, { length } = prompt.tokens;
    if (!length) throw new RangeError("The prompt is empty.");
    if (length <= context) return prompt;
    const isFirst = !messages.some(({ role }) => role === "assistant");
    const advice = isFirst ? `Shorten it${images.length > 1 ? ", or send fewer images" : ""}.` : "Shorten the message, or start a new chat.";
    throw new RangeError(`The ${isFirst ? "message" : "chat"} has ${length} tokens, but the model holds ${context}. ${advice}`);
  }

  /** `begin` gets the reply, and gives a generator whose values `textOf` turns into text. */
  function replyOf(begin, textOf) {
    const reply = { text: "", finish: null, tokens: 0, promptTokens: 0, cachedTokens: 0, tokensPerSecond: 0 }, values = begin(reply);
    async function* pieces() {
      const before = turn, { promise, resolve: release } = Promise.withResolvers();
      turn = before.then(() => promise);
      await before;
      try {
        let next;
        while (!(next = await values.next()).done) {
          const piece = textOf(next.value);
          reply.text += piece;
          if (piece) yield piece;
        }
        reply.finish = next.value;
      } finally {
        reply.finish ??= "stopped";
        await values.return();
        release();
      }
    }
    const stream = pieces();
    return Object.assign(reply, { [Symbol.asyncIterator]: () => stream });
  }

  function generate(given, options = {}) {
    if (speech) throw new TypeError("This model transcribes speech. Call transcribe().");
    let prompt = promptOf(messagesOf(given, imageRules));
    const promptTokens = prompt.tokens.length;
    if (starts.length) prompt = { source: tensor(prompt.tokens, 1, promptTokens), tokens: starts };
    return replyOf((reply) => decoder.generate(prompt, checked(options), Object.assign(reply, { promptTokens })), textStream(tokenizer));
  }

  function transcribe(audio, options = {}) {
    if (!speech) throw new TypeError("This model takes no audio.");
    return replyOf((reply) => transcription(decoder, audio, options, textStream(tokenizer), reply), String);
  }

  async function image(source) {
    if (!imageRules) throw new TypeError("This model takes no images.");
    return Picture.of(source, imageRules);
  }

  const { title, adapter, plan, lost, dispose } = model;
  const abilities = { takesImages: Boolean(imageRules), takesAudio: Boolean(speech), converses: !starts.length };
  return { title, adapter, plan, lost, dispose, context, ...abilities, generate, transcribe, image };
}
