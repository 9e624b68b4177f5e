export type DType =
  | "float32" | "float16" | "bfloat16" | "complex64" | "bool"
  | "int8" | "uint8" | "int16" | "uint16" | "int32" | "uint32" | "int64";

/** bfloat16 is its bits in a Uint16Array, as is float16 where there is no Float16Array. bool is a Uint8Array. */
export type Data = ArrayBufferView & (ArrayLike<number> | ArrayLike<bigint>);

/** Contiguous elements. A complex one is two numbers. */
export interface Tensor { dtype: DType; shape: number[]; data: Data }
/** A result that stays on the GPU, for another call of the same model. */
export interface DeviceTensor { dtype: DType; shape: number[]; read(): Promise<Tensor>; dispose(): void }
export type Input = { shape: readonly number[]; data: Data | readonly (number | bigint | boolean)[] } | DeviceTensor | number | bigint;
/** An integer is a bigint where no number is exact, from 2 ** 53 on. */
export type Output = Tensor | number | bigint | boolean | string | null;

export interface Signature {
  /** An integer has no dtype, and its range is the one entry of `shape`. A `max` of null is none. */
  inputs: { name: string; dtype: DType | null; shape: { min: number; max: number | null }[] }[];
  outputs: { name: string; dtype: DType | null }[];
}

export interface LoadOptions {
  onProgress?: (loadedBytes: number, totalBytes: number) => void;
  /** By default, the best that the adapter can run and compile. */
  plan?: "matrices" | "large" | "fast" | "f16" | "portable" | "software";
  /** Makes the model's random ops repeatable, from the load and from each `reset`. */
  seed?: number | bigint;
  /** Keep the weights in the browser's cache storage. The default is true. */
  cache?: boolean;
  /** A download fails when nothing has come for this long. The default is 30. */
  stallSeconds?: number;
}

export interface Model {
  readonly title: string;
  readonly adapter: string;
  readonly plan: string;
  readonly methods: ReadonlyMap<string, Signature>;
  /** Resolves with a message if the device is lost. */
  readonly lost: Promise<string>;
  /** Inputs go by name or in order. A single result without a name is `output`. Calls take turns. */
  run(inputs?: Record<string, Input> | readonly Input[], method?: string): Promise<Record<string, Output>>;
  run(
    inputs: Record<string, Input> | readonly Input[], method: string | undefined, options: { onDevice: boolean },
  ): Promise<Record<string, DeviceTensor | Output>>;
  /** The call that was saved with the site, and its results in Python. `half` is set for precision="f16". */
  sample(): Promise<{ method: string; inputs: Record<string, Input>; outputs: Record<string, Output>; half: boolean } | null>;
  /** Gives the model's mutable buffers their exported values again. */
  reset(): Promise<void>;
  dispose(): void;
}

/** `url` is that of a site's `model.json`, or of its folder. */
export function load(url: string | URL, options?: LoadOptions): Promise<Model>;
