// Generates text with a language model's site. Its types are in etwgpu-chat.d.ts.

import { load } from "./etwgpu.js";

// A result takes several steps' time to come back through a browser, so this many are under way at most.
const MOST_AHEAD = 8;
// Steps beyond the end of a reply are wasted, so there are only as many as take about this long.
const AHEAD_MS = 20;
const GOLDEN = 0xd1b54a32d192ed03n;
// The input that stands for the token which the step before drew.
const DRAWN = -1;

const tensor = (data, ...shape) => ({ data, shape });

async function library(model, name) {
  const url = URL.createObjectURL(new Blob([await model.file(name)], { type: "text/javascript" }));
  return import(url).finally(() => URL.revokeObjectURL(url));
}

function checked({ temperature = 0, topK = 50, topP = 1, minP = 0, maxTokens = Infinity, seed, signal }) {
  const demand = (name, value, holds, what) => {
    if (typeof value !== "number" || !holds) throw new RangeError(`${name} must be ${what}, but is ${value}.`);
  };
  demand("temperature", temperature, temperature >= 0 && temperature < Infinity, "0 or more");
  demand("topK", topK, Number.isInteger(topK) && topK >= 0, "a whole number from 0");
  demand("topP", topP, topP > 0 && topP <= 1, "above 0, and at most 1");
  demand("minP", minP, minP >= 0 && minP <= 1, "from 0 to 1");
  demand("maxTokens", maxTokens, Math.floor(maxTokens) === maxTokens && maxTokens >= 1, "a whole number from 1");
  const first = seed == null ? crypto.getRandomValues(new BigUint64Array(1))[0] : BigInt(seed) * GOLDEN * GOLDEN;
  return { temperature, topK, topP, minP, maxTokens, seed: first, signal };
}

/** Runs one sequence, whose token at each position has the cache's slot of that number. */
class Decoder {
  #known = [];
  #suffix = "";
  #ahead = 2;

  constructor(model) {
    Object.assign(this, model.chat, { model });
  }

  /** Submits a step, and gives the token that it draws. That also stays on the GPU, for the next step. */
  async #step(tokens, position, options, number) {
    const { model, vocabulary } = this, { temperature, topK, topP, minP } = options;
    const length = position + tokens.length, keys = Math.min(Math.ceil(length / this.keyBucket) * this.keyBucket, this.context);
    // The slots are padded on the left, with the complement of one that may be read.
    const slots = BigInt64Array.from({ length: keys }, (_, n) => BigInt(Math.max(n - keys + length, ~0)));
    const drawing = [tensor([temperature], 1), tensor(BigInt64Array.of(options.seed + GOLDEN * BigInt(number)), 1)];
    const positions = tokens.map((_, n) => position + n), method = (tokens.length > 1 ? "prompt" : "token") + this.#suffix;
    const inputs = [tensor(tokens, 1, tokens.length), tensor(positions, 1, tokens.length), tensor(slots, 1, keys), tensor([1, 1], 1, 2)];
    const calls = [model.run([...inputs, ...drawing], method)], kept = topK < vocabulary ? topK : 0;
    if (number >= 0 && temperature > 0 && (kept || topP < 1 || minP > 0)) {
      const words = Math.ceil(vocabulary / 32), unchanged = [tensor([-1], 1, 1), tensor([1, 1], 1, 1, 2)];
      const limits = [tensor(new Int32Array(words).fill(-1), 1, words), tensor([kept, topP, minP], 1, 3)];
      calls.push(model.run([...unchanged, ...limits, kept || (topP < 1 ? vocabulary : 1), ...drawing], "sample"));
    }
    return Number((await Promise.all(calls)).at(-1).output.data[0]);
  }

  /** How many of the first tokens the cache holds. A recurrent state serves only if all of it fits. */
  async #reuse(tokens) {
    const suffix = tokens.length > this.shortContext ? "_long" : "", known = suffix === this.#suffix ? this.#known : [];
    const common = tokens.findIndex((token, n) => token !== known[n] || n === tokens.length - 1);
    this.#suffix = suffix;
    this.#known = [];
    if (this.rewinds || (common && common === known.length)) return common;
    await this.model.reset();
    return 0;
  }

  /** Yields the tokens after `prompt`, and gives why they end. */
  async *generate(prompt, options, reply) {
    const tokens = [...prompt], flying = [];
    let fed = (reply.cachedTokens = await this.#reuse(tokens)), failed = false;
    const submit = (piece) => {
      const step = this.#step(piece, fed, options, (fed += piece.length) - prompt.length);
      step.catch(() => (failed = true));
      return step;
    };
    try {
      for (;;) {
        while (fed < tokens.length && !flying.length) {
          if (options.signal?.aborted) return "stopped";
          const left = tokens.length - fed, step = submit(tokens.slice(fed, fed + (left < this.leastChunk ? 1 : this.chunk)));
          if (fed < tokens.length) await step;
          else flying.push(step);
        }
        const room = Math.min(this.#suffix ? this.context : this.shortContext, prompt.length + options.maxTokens - 1);
        // A step that was in vain would spoil a recurrent state for the next reply.
        while (flying.length < (this.rewinds ? this.#ahead : 1) && fed < room) flying.push(submit([DRAWN]));
        const token = await flying.shift();
        if (this.ends.includes(token)) return "end";
        tokens.push(token);
        yield token;
        this.#ahead = Math.min(2 + Math.floor(reply.tokensPerSecond * AHEAD_MS / 1000), MOST_AHEAD);
        if (options.signal?.aborted) return "stopped";
        if (tokens.length - prompt.length === options.maxTokens) return "length";
        if (tokens.length > this.context) return "context";
        if (!this.#suffix && tokens.length > this.shortContext) fed = await this.#reuse(tokens);
      }
    } finally {
      if (!failed) this.#known = tokens.slice(0, fed);
    }
  }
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
  const decoder = new Decoder(model), { context, special } = model.chat;
  let turn = Promise.resolve();

  function promptOf(given) {
    const messages = typeof given === "string" ? [{ role: "user", content: given }] : given;
    if (!Array.isArray(messages) || !messages.every((message) => typeof message?.content === "string")) {
      throw new TypeError("The prompt must be a string, or messages like { role, content } whose content is a string.");
    }
    const text = template ? template.render({ ...special, messages, add_generation_prompt: true }) : messages.map((m) => m.content).join("");
    const { ids } = tokenizer.encode(text, { add_special_tokens: !template });
    if (!ids.length) throw new RangeError("The prompt is empty.");
    if (ids.length <= context) return ids;
    const isFirst = !messages.some(({ role }) => role === "assistant");
    const advice = isFirst ? "Shorten it." : "Shorten the message, or start a new chat.";
    throw new RangeError(`The ${isFirst ? "message" : "chat"} has ${ids.length} tokens, but the model holds ${context}. ${advice}`);
  }

  async function* pieces(prompt, options, reply) {
    const before = turn, { promise, resolve: done } = Promise.withResolvers();
    turn = before.then(() => promise);
    await before;
    const tokens = decoder.generate(prompt, options, reply), made = [];
    // A token's text may depend on the one before, and a character can take several.
    let start = 0, shown = 0, began;
    const decoded = (stop) => (stop > start ? tokenizer.decode(made.slice(start, stop), { skip_special_tokens: true, clean_up_tokenization_spaces: false }) : "");
    try {
      for (;;) {
        const { value, done: isOver } = await tokens.next();
        if (isOver) {
          reply.finish = value;
          return;
        }
        began ??= performance.now();
        reply.tokens = made.push(value);
        if (made.length > 1) reply.tokensPerSecond = (made.length - 1) * 1e3 / Math.max(performance.now() - began, 1);
        const piece = decoded(made.length).slice(decoded(shown).length);
        if (!piece || piece.endsWith("\ufffd")) continue;
        [start, shown] = [shown, made.length];
        reply.text += piece;
        yield piece;
      }
    } finally {
      reply.finish ??= "stopped";
      await tokens.return();
      done();
    }
  }

  function generate(given, options = {}) {
    const prompt = promptOf(given);
    const reply = { text: "", finish: null, tokens: 0, promptTokens: prompt.length, cachedTokens: 0, tokensPerSecond: 0 };
    const stream = pieces(prompt, checked(options), reply);
    return Object.assign(reply, { [Symbol.asyncIterator]: () => stream });
  }

  const { title, adapter, plan, lost, dispose } = model;
  return { title, adapter, plan, lost, dispose, context, generate };
}
