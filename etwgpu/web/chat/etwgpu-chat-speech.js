// From audio to text, as Whisper does it: each window starts where the last one's text ended.

import { checked, tensor } from "./etwgpu-chat-decoder.js";

// A timestamp counts the encoder's positions, each of which has so many frames.
const FRAMES_A_STEP = 2;

/** One channel at that rate. */
async function samplesOf(audio, rate) {
  const name = audio.name ?? "The audio";
  let samples = audio;
  if (audio instanceof Blob) {
    const sound = await new OfflineAudioContext(1, 1, rate).decodeAudioData(await audio.arrayBuffer()).catch(() => {
      throw new TypeError(`${name} is no audio that this browser can read.`);
    });
    samples = new Float32Array(sound.length);
    for (let channel = 0; channel < sound.numberOfChannels; channel++) {
      sound.getChannelData(channel).forEach((x, n) => (samples[n] += x / sound.numberOfChannels));
    }
  }
  if (!samples.length) throw new RangeError(`${name} has no samples.`);
  if (!samples.every(Number.isFinite)) throw new RangeError(`${name} has samples that are NaN or infinite.`);
  return samples;
}

/** The frames of each mel band, in the scale that Whisper takes. There are enough for one window at least. */
async function logMel(model, samples) {
  const { window, hop, frames, filters } = model.chat.speech, bins = (window >> 1) + 1;
  const length = Math.max(samples.length, frames * hop), total = Math.floor(length / hop);
  const bands = Array.from({ length: filters.length / bins }, () => new Float32Array(total));
  const taper = Array.from({ length: window }, (_, n) => Math.sin(Math.PI * n / window) ** 2);
  const reflected = (n) => samples[n < length ? Math.abs(n) : 2 * length - 2 - n] ?? 0;
  for (let first = 0; first < total; first += frames) {
    const part = new Float32Array((frames - 1) * hop + window).map((_, n) => reflected(first * hop - (window >> 1) + n));
    const { output } = await model.run([tensor(part, part.length), tensor(taper, window), tensor(filters, bands.length, bins)], "spectrogram");
    bands.forEach((band, n) => band.set(output.data.subarray(n * frames, n * frames + Math.min(frames, total - first)), first));
  }
  const loudest = Math.max(...bands.map((band) => band.reduce((most, x) => Math.max(most, x))));
  return bands.map((band) => band.map((x) => (Math.max(x, loudest - 8) + 4) / 4));
}

/** With `timestamps`, one opens each segment and one closes it, and none goes back. */
function rulesOf({ speech, vocabulary, ends }, timestamps) {
  const first = speech.first_timestamp;
  function allowed(answer) {
    const mask = new Uint8Array(vocabulary).fill(1), latest = Math.max(...answer);
    for (const token of [...speech.never, ...(answer.length ? [] : speech.never_first)]) mask[token] = 0;
    if (!timestamps) return mask;
    mask[speech.no_timestamps] = 0;
    if (!answer.length) return mask.fill(0, 0, first).fill(0, first + (speech.latest_start ?? Infinity) + 1);
    if (answer.at(-1) < first) return mask.fill(0, first, latest + 1);
    if (answer.length === 1 || answer.at(-2) >= first) return mask.fill(0, first);
    return mask.fill(0, 0, ends[0]).fill(0, first, latest);
  }
  return { allowed, group: timestamps ? first : null };
}

/** A window's segments, and how many frames those cover. Two timestamps in a row part two. A last one that is not closed is left out. */
function segmentsOf(tokens, first, frames) {
  const frame = (token) => Math.max(token - first, 0) * FRAMES_A_STEP;
  const cuts = [...tokens.keys()].filter((n) => tokens[n - 1] >= first && tokens[n] >= first);
  if (!cuts.length) return [[[0, frame(Math.max(0, ...tokens)) || frames, tokens]], frames];
  const isWhole = tokens.at(-2) < first && tokens.at(-1) >= first;
  if (isWhole) cuts.push(tokens.length);
  const parts = cuts.map((cut, n) => tokens.slice(cuts[n - 1] ?? 0, cut));
  const covered = isWhole ? frames : frame(parts.at(-1).at(-1));
  return [parts.map((part) => [frame(part[0]), frame(part.at(-1)), part]), covered || frames];
}

/** Checks the request at once. The result yields the texts of the segments, and gives why they end. */
export function transcription(decoder, audio, { language, task = "transcribe", timestamps = false, ...rest }, decode, reply) {
  const { speech, context, vocabulary, starts } = decoder, { languages, tasks, frames, first_timestamp: first } = speech;
  const options = checked(rest), codes = Object.keys(languages);
  const demand = (name, value, known) => {
    if (!known.includes(value)) throw new RangeError(`${name} is ${value}, but must be one of ${known.join(", ")}.`);
  };
  if (!(audio instanceof Blob || audio instanceof Float32Array)) {
    throw new TypeError(`The audio must be a file, or a Float32Array of ${speech.rate} samples a second.`);
  }
  if (language != null) demand("language", language, codes.length ? codes : ["en"]);
  demand("task", task, codes.length ? Object.keys(tasks) : ["transcribe"]);
  Object.assign(reply, { language: codes.length ? language ?? null : "en", segments: [] });

  async function answer(source, tokens, own) {
    const maxTokens = Math.min(own.maxTokens, context - tokens.length), made = [];
    reply.promptTokens += tokens.length;
    for await (const token of decoder.generate({ source, tokens }, { ...own, maxTokens }, reply)) made.push(token);
    return made;
  }

  async function detect(source) {
    const mask = new Uint8Array(vocabulary);
    for (const code of codes) mask[languages[code]] = 1;
    const [found] = await answer(source, [starts[0]], { ...checked({ maxTokens: 1 }), rules: { allowed: () => mask } });
    return codes.find((code) => languages[code] === found);
  }

  async function* texts() {
    const samples = await samplesOf(audio, speech.rate), bands = await logMel(decoder.model, samples), total = bands[0].length;
    const isTimed = timestamps || total > frames, rules = rulesOf(decoder, isTimed);
    const seconds = (frame) => Math.min(frame * speech.hop, samples.length) / speech.rate;
    for (let seek = 0; seek < total; ) {
      const source = tensor(new Float32Array(bands.length * frames), 1, bands.length, frames);
      bands.forEach((band, n) => source.data.set(band.subarray(seek, seek + frames), n * frames));
      reply.language ??= await detect(source);
      const prompt = [starts[0], ...(codes.length ? [languages[reply.language], tasks[task]] : []), ...(isTimed ? [] : [speech.no_timestamps])];
      const tokens = await answer(source, prompt, { ...options, rules });
      const [parts, covered] = segmentsOf(tokens, first, Math.min(frames, total - seek));
      for (const [start, stop, own] of parts) {
        const text = own.filter((token) => token < first).map(decode).join("");
        if (!text) continue;
        reply.segments.push({ start: seconds(seek + start), end: seconds(seek + stop), text });
        yield text;
      }
      if (options.signal?.aborted) return "stopped";
      seek += covered;
    }
    return "end";
  }
  return texts();
}
