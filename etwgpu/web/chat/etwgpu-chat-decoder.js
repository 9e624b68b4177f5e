// Runs one sequence, whose token at each position has the cache's slot of that number.
//
// A prompt has `tokens`. It may have a `source`, which is an encoder's input, or `pictures`, each a `tile` whose features
// stand for the tokens from `start` to `stop`. With those, `rotary` may have three positions for each token.

// A result takes several steps' time to come back through a browser, so this many are under way at most.
const MOST_AHEAD = 8;
// Steps beyond the end of a reply are wasted, so there are only as many as take about this long.
const AHEAD_MS = 20;
const GOLDEN = 0xd1b54a32d192ed03n;
// The input that stands for the token which the step before drew.
const DRAWN = -1;

export const tensor = (data, ...shape) => ({ data, shape });

const picturesIn = ({ pictures = [] }, start, stop) => pictures.filter((one) => one.start < stop && start < one.stop);

export function checked({ temperature = 0, topK = 50, topP = 1, minP = 0, maxTokens = Infinity, seed, signal }) {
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

/** Two sequences that are equal in these up to a position compute the same there. */
function identities({ source, pictures = [] }, tokens) {
  const found = [...tokens];
  if (source) found[0] = source;
  for (const { start, tile } of pictures) found[start] = tile;
  return found;
}

/** Of RoPE, along each of its three axes. */
function positionsOf({ rotary }, places) {
  if (!rotary) return [places, places, places];
  return rotary.map((axis) => places.map((at) => axis[at] ?? axis.at(-1) + at - axis.length + 1));
}

export class Decoder {
  #known = [];
  #source = null;
  #suffix = "";
  #ahead = 2;

  constructor(model) {
    Object.assign(this, model.chat, { model });
  }

  /** The method for these tokens, and its inputs but for those of the draw. */
  #call(prompt, tokens, start) {
    const count = tokens.length, stop = start + count, places = tokens.map((_, n) => start + n), axes = positionsOf(prompt, places);
    const keys = Math.min(Math.ceil(stop / this.keyBucket) * this.keyBucket, this.context), row = prompt.source ? 0 : 1;
    // The slots are padded on the left, with the complement of one that may be read.
    const slots = new BigInt64Array(keys).fill(~0n);
    for (let n = 0; n < stop; n++) slots[keys - stop + n] = BigInt(n);
    const byRole = {
      tokens: tensor(tokens, 1, count), positions: tensor(axes[0], 1, count), slots: tensor(slots, 1, keys),
      rows: tensor([row, row], 1, 2), range: tensor(places, count), start: tensor([start], 1),
    };
    const inputs = this.inputs.map((role) => byRole[role]), pictures = picturesIn(prompt, start, stop);
    if (!pictures.length) return [inputs, (count > 1 && this.model.methods.has("prompt") ? "prompt" : "token") + this.#suffix];

    const [, width] = pictures[0].tile.features.shape, features = new Float32Array(count * width), marks = new Array(keys).fill(0);
    let filled = 0;
    for (const picture of pictures) {
      const part = picture.tile.features.data.subarray(Math.max(start - picture.start, 0) * width, (stop - picture.start) * width);
      features.set(part, filled);
      filled += part.length;
    }
    for (const picture of picturesIn(prompt, 0, stop)) marks.fill(1, keys - stop + picture.start, keys - stop + picture.stop);
    return [[...inputs, tensor(features, count, width), tensor(axes.flat(), 3, 1, count), tensor(marks, 1, keys)], "pictures"];
  }

  /** Submits a step, and gives the token that it draws. That also stays on the GPU, for the next step. */
  async #step(prompt, tokens, start, options, answer) {
    const { model, vocabulary } = this, { temperature, topK, topP, minP, rules } = options;
    const number = start + tokens.length - prompt.tokens.length, [inputs, method] = this.#call(prompt, tokens, start);
    const drawing = [tensor([temperature], 1), tensor(BigInt64Array.of(options.seed + GOLDEN * BigInt(number)), 1)];
    const calls = [model.run([...inputs, ...drawing], method)], kept = topK < vocabulary ? topK : 0;
    const truncates = temperature > 0 && (kept || topP < 1 || minP > 0);
    if (number >= 0 && (truncates || rules)) {
      const words = new Int32Array(Math.ceil(vocabulary / 32)).fill(rules ? 0 : -1);
      rules?.allowed(answer).forEach((bit, token) => (words[token >> 5] |= bit << (token & 31)));
      const given = [tensor([-1], 1, 1), tensor([1, 1], 1, 1, 2), tensor(words, 1, words.length)];
      if (this.starts.length) given.push(tensor([rules?.group ?? vocabulary], 1, 1));
      if (truncates) given.push(tensor([kept, topP, minP], 1, 3), kept || (topP < 1 ? vocabulary : 1));
      else given.push(tensor([0, 1, 0], 1, 3), 1);
      calls.push(model.run([...given, ...drawing], "sample"));
    }
    return Number((await Promise.all(calls)).at(-1).output.data[0]);
  }

  /** How many of the first tokens the cache holds. A recurrent state serves only if all of it fits. */
  async #reuse(prompt, tokens) {
    const suffix = tokens.length > this.shortContext ? "_long" : "", known = suffix === this.#suffix ? this.#known : [];
    const common = identities(prompt, tokens).findIndex((one, n) => one !== known[n] || n === tokens.length - 1);
    this.#suffix = suffix;
    this.#known = [];
    if (this.rewinds || (common && common === known.length)) return common;
    await this.model.reset();
    return 0;
  }

  /** Where the next piece of a prompt ends. The tokens of a picture may attend to its later ones, so it waits for a piece that holds it all. */
  #pieceEnd(prompt, start, end) {
    let stop = Math.min(start + this.chunk, end);
    const pictures = picturesIn(prompt, start, stop), last = pictures.at(-1);
    if (last?.stop > stop && last.start - start >= pictures.length) stop = last.start;
    return stop - start >= this.leastChunk || picturesIn(prompt, start, stop).length ? stop : start + 1;
  }

  /** Runs the encoders that this part of the prompt needs. */
  async #encode(prompt, start, stop) {
    if (prompt.source && prompt.source !== this.#source) {
      this.#source = null;
      await this.model.run([prompt.source, tensor([0], 1)], "encode");
      this.#source = prompt.source;
    }
    for (const { tile } of picturesIn(prompt, start, stop)) {
      tile.features ??= (await this.model.run(tile.inputs, "tower")).output;
      tile.inputs = null;
    }
  }

  /** Yields the tokens after `prompt`, and gives why they end. `options.rules` may say which are `allowed` after an answer so far. */
  async *generate(prompt, options, reply) {
    const tokens = [...prompt.tokens], answer = [], flying = [];
    let fed = (reply.cachedTokens = await this.#reuse(prompt, tokens)), failed = false, began;
    const submit = (piece) => {
      const step = this.#step(prompt, piece, fed, options, answer);
      fed += piece.length;
      step.catch(() => (failed = true));
      return step;
    };
    // A step that was in vain would spoil a recurrent state for the next reply.
    const goesAhead = this.rewinds && !options.rules;
    try {
      for (;;) {
        while (fed < tokens.length && !flying.length) {
          if (options.signal?.aborted) return "stopped";
          const stop = this.#pieceEnd(prompt, fed, tokens.length);
          await this.#encode(prompt, fed, stop);
          const step = submit(tokens.slice(fed, stop));
          if (fed < tokens.length) await step;
          else flying.push(step);
        }
        const room = Math.min(this.#suffix ? this.context : this.shortContext, prompt.tokens.length + options.maxTokens - 1);
        while (flying.length < (goesAhead ? this.#ahead : 1) && fed < room) flying.push(submit([DRAWN]));
        const token = await flying.shift();
        if (this.ends.includes(token)) return "end";
        tokens.push(token);
        answer.push(token);
        reply.tokens++;
        began ??= performance.now();
        if (answer.length > 1) reply.tokensPerSecond = (answer.length - 1) * 1e3 / Math.max(performance.now() - began, 1);
        yield token;
        this.#ahead = Math.min(2 + Math.floor(reply.tokensPerSecond * AHEAD_MS / 1000), MOST_AHEAD);
        if (options.signal?.aborted) return "stopped";
        if (answer.length === options.maxTokens) return "length";
        if (tokens.length > this.context) return "context";
        if (!this.#suffix && tokens.length > this.shortContext) fed = await this.#reuse(prompt, tokens);
      }
    } finally {
      if (!failed) this.#known = identities(prompt, tokens).slice(0, fed);
    }
  }
}
