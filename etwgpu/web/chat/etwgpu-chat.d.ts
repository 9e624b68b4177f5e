import type { LoadOptions, Model } from "./etwgpu.js";

declare const picture: unique symbol;
/** An image that is scaled and cut for one chat. It keeps its features, so give the same one in later turns. */
export interface Picture { readonly [picture]: true }

/** Its images go before its text. */
export interface Message { role: string; content: string; images?: readonly Picture[] }

export interface GenerateOptions {
  /** 0, the default, takes the likeliest token. */
  temperature?: number;
  /** The default is 50, and 0 keeps every token. */
  topK?: number;
  topP?: number;
  minP?: number;
  maxTokens?: number;
  seed?: number | bigint;
  /** Ends the reply at its next token. So does leaving the loop. */
  signal?: AbortSignal;
}

/** It runs while it is iterated, and gives its text in pieces. The fields are those so far. */
export interface Reply extends AsyncIterable<string> {
  readonly text: string;
  /** An end token, `maxTokens`, a full context, or the caller. */
  readonly finish: "end" | "length" | "context" | "stopped" | null;
  readonly tokens: number;
  readonly promptTokens: number;
  /** Of the prompt: those that earlier replies left in the cache. */
  readonly cachedTokens: number;
  readonly tokensPerSecond: number;
}

export interface TranscribeOptions extends GenerateOptions {
  /** A code such as "fr". By default the model detects it. */
  language?: string;
  task?: "transcribe" | "translate";
  /** Without them, audio that fits one window is one segment. */
  timestamps?: boolean;
}

/** Its pieces are the texts of its segments, whose times are in seconds. */
export interface Transcript extends Reply {
  readonly language: string | null;
  readonly segments: readonly { start: number; end: number; text: string }[];
}

export interface Chat extends Pick<Model, "title" | "adapter" | "plan" | "lost" | "dispose"> {
  /** The most tokens of a prompt with its reply. */
  readonly context: number;
  readonly takesImages: boolean;
  readonly takesAudio: boolean;
  /** An encoder-decoder does not: it answers one text. */
  readonly converses: boolean;
  /** Throws at once if the prompt does not fit. Replies take turns. */
  generate(prompt: string | readonly Message[], options?: GenerateOptions): Reply;
  image(source: ImageBitmapSource): Promise<Picture>;
  /** A file, or one channel at the model's rate, which for Whisper is 16 kHz. */
  transcribe(audio: Blob | Float32Array, options?: TranscribeOptions): Transcript;
}

export function loadChat(url: string | URL, options?: LoadOptions): Promise<Chat>;
