import type { LoadOptions, Model } from "./etwgpu.js";

export interface Message { role: string; content: string }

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

export interface Chat extends Pick<Model, "title" | "adapter" | "plan" | "lost" | "dispose"> {
  /** The most tokens of a prompt with its reply. */
  readonly context: number;
  /** Throws at once if the prompt does not fit. Replies take turns. */
  generate(prompt: string | readonly Message[], options?: GenerateOptions): Reply;
}

export function loadChat(url: string | URL, options?: LoadOptions): Promise<Chat>;
