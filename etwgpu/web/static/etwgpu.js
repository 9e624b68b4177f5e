// Plays the plans that `etwgpu web` writes. It knows buffers, pipelines and size expressions, and no ops.
// Its types are in etwgpu.d.ts.

const VERSION = 2;
const IDLE_STAGINGS = 8;
// An input of such a size goes up faster through a buffer that is already mapped.
const LEAST_STAGED_BYTES = 64 << 10;
const MOST_STAGED_BYTES = 16 << 20;
// A longer wait has little to gain from being polled.
const POLL_MS = 8;
// The GPU starts on this many dispatches while the browser still translates the others.
const FIRST_BATCH = 16;
const ARRAYS = {
  float32: Float32Array, float16: globalThis.Float16Array ?? Uint16Array, bfloat16: Uint16Array,
  complex64: Float32Array, bool: Uint8Array, int8: Int8Array, uint8: Uint8Array, int16: Int16Array,
  uint16: Uint16Array, int32: Int32Array, uint32: Uint32Array, int64: BigInt64Array,
};

const RANGES = {
  bool: [0, 1], int8: [-128, 127], uint8: [0, 255], int16: [-32768, 32767], uint16: [0, 65535],
  int32: [-(2 ** 31), 2 ** 31 - 1], uint32: [0, 2 ** 32 - 1], int64: [-(2n ** 63n), 2n ** 63n - 1n],
};

const roundUp = (n, unit) => Math.ceil(n / unit) * unit;
const countOf = (dtype, shape) => shape.reduce((a, b) => a * b, dtype === "complex64" ? 2 : 1);
const bytesOf = (view) => new Uint8Array(view.buffer, view.byteOffset, view.byteLength);
/** A whole number as a Number, or as a BigInt where no Number is exact. */
const exact = (whole) => (Number.isSafeInteger(Number(whole)) ? Number(whole) : BigInt(whole));
const plain = (entry) => ("number" in entry ? Number(entry.number) : "integer" in entry ? exact(entry.integer) : entry.value);
const filled = (message, values) => values.reduce((text, value) => text.replace("{}", value), message);

function tensorOf(dtype, shape, bytes) {
  const data = new ARRAYS[dtype](countOf(dtype, shape));
  if (bytes) bytesOf(data).set(bytes.subarray(0, data.byteLength));
  return { dtype, shape, data };
}

// Sizes. They are worked out as BigInts, since a product of sizes soon passes 2 ** 53.

function floorDivide(a, b) {
  if (!b) return 0n;
  return a % b !== 0n && a < 0n !== b < 0n ? a / b - 1n : a / b;
}

const OPERATIONS = {
  add: (a, b) => a + b,
  mul: (a, b) => a * b,
  floordiv: floorDivide,
  mod: (a, b) => (b ? a - floorDivide(a, b) * b : 0n),
  min: (a, b) => (a < b ? a : b),
  max: (a, b) => (a > b ? a : b),
  positive: (a) => BigInt(a > 0n),
  zero: (a) => BigInt(a === 0n),
  where: (condition, a, b) => (condition ? a : b),
};

// The words of a float64 formula, as in ir/real.py. Where Python raises, the result is NaN.
const rounding = (round) => (x) => (Number.isFinite(x) ? round(x) + 0 : NaN);
const FLOAT_OPERATIONS = {
  neg: (x) => -x,
  abs: Math.abs,
  sqrt: Math.sqrt,
  floor: rounding(Math.floor),
  ceil: rounding(Math.ceil),
  trunc: rounding(Math.trunc),
  round: rounding((x) => (Math.abs(x % 1) === 0.5 ? 2 * Math.round(x / 2) : Math.round(x))),
  bits: (x) => new Int32Array(Float32Array.of(x).buffer)[0],
  add: (a, b) => a + b,
  sub: (a, b) => a - b,
  mul: (a, b) => a * b,
  div: (a, b) => (b === 0 ? NaN : a / b),
  pow(a, b) {
    if (a === 1 || (a === -1 && Math.abs(b) === Infinity)) return 1;
    return Number.isFinite(a) && Number.isFinite(b) && !Number.isFinite(a ** b) ? NaN : a ** b;
  },
  min: (a, b) => (b < a ? b : a),
  max: (a, b) => (b > a ? b : a),
  lt: (a, b) => Number(a < b),
  le: (a, b) => Number(a <= b),
  eq: (a, b) => Number(a === b),
};
const INT64_MAX = 2n ** 63n - 1n;

function throughFloats(formula, args) {
  const stack = [];
  for (const word of formula.trim().split(/\s+/)) {
    const operation = FLOAT_OPERATIONS[word];
    if (operation) stack.push(operation(...stack.splice(-operation.length)));
    else stack.push(Number(word.startsWith("$") ? args[word.slice(1)] : word.replace("inf", "Infinity")));
  }
  const whole = Number.isFinite(stack[0]) ? BigInt(Math.trunc(stack[0])) : 0n;
  return OPERATIONS.min(OPERATIONS.max(whole, -INT64_MAX), INT64_MAX);
}

/** The earlier rows that a row reads. */
const operandsOf = ([op, ...args]) => (op === "const" || op === "symbol" ? [] : args.slice(op === "real" ? 1 : 0));

/** The exact value of every row of a size table. A symbol without a value counts as its lower bound. */
function evaluate(rows, symbols) {
  const values = [];
  for (const row of rows) {
    const [op, first, second] = row, operands = operandsOf(row).map((earlier) => values[earlier]);
    if (op === "const") values.push(BigInt(first));
    else if (op === "symbol") values.push(symbols.get(first) ?? BigInt(second));
    else if (op === "real") values.push(throughFloats(first, operands));
    else values.push(OPERATIONS[op](...operands));
  }
  return values.map(exact);
}

// Inputs

/** The elements of a plain array, none of which may change its value on the way. */
function elementsOf(name, dtype, numbers) {
  const [least, most] = RANGES[dtype] ?? [];
  return ARRAYS[dtype].from(numbers, (x, n) => {
    const isNumber = ["number", "bigint", "boolean"].includes(typeof x);
    const isWhole = typeof x !== "number" || Number.isSafeInteger(x);
    if (!isNumber || (most && !(isWhole && x >= least && x <= most))) {
      const wanted = most ? `whole numbers from ${least} to ${most}` : "numbers";
      throw new RangeError(`${name}: element ${n} is ${isNumber ? x : typeof x}, but ${dtype} holds ${wanted}.`);
    }
    return dtype === "int64" ? BigInt(x) : Number(x);
  });
}

/** The caller may change its array once `run` has returned, so it is copied unless it is `usedAtOnce`. */
function converted({ name, dtype, sizes }, value, usedAtOnce) {
  if (!dtype) {
    if (typeof value === "bigint") return exact(value);
    if (!Number.isInteger(value)) throw new TypeError(`${name}: expected an integer, but got ${typeof value}.`);
    if (!Number.isSafeInteger(value)) throw new RangeError(`${name}: a Number as large as ${value} is not exact. Pass a BigInt.`);
    return value;
  }
  if (!(value?.data || value instanceof DeviceTensor) || !Array.isArray(value.shape) || !value.shape.every(Number.isInteger)) {
    throw new TypeError(`${name}: expected a tensor, as { data, shape }.`);
  }
  const kind = ARRAYS[dtype], shape = [...value.shape];
  if (shape.length !== sizes.length) {
    throw new RangeError(`${name}: the shape is [${shape}], but this model takes ${sizes.length} dimensions.`);
  }
  if (value instanceof DeviceTensor) {
    if (value.dtype !== dtype) throw new TypeError(`${name}: this model takes ${dtype}, but got ${value.dtype}.`);
    return value;
  }
  const isBits = kind === Uint16Array && dtype !== "uint16";
  const isTyped = value.data instanceof kind || (dtype === "uint8" && value.data instanceof Uint8ClampedArray);
  if (!isTyped && (isBits || !Array.isArray(value.data))) {
    throw new TypeError(`${name}: ${dtype} takes a ${kind.name}, but got a ${value.data.constructor.name}.`);
  }
  if (value.data.length !== countOf(dtype, shape)) {
    throw new RangeError(`${name}: the shape [${shape}] does not fit ${value.data.length} elements.`);
  }
  if (!isTyped) return { dtype, shape, data: elementsOf(name, dtype, value.data) };
  // WebGPU takes no buffer whose size can change.
  const { resizable, growable } = value.data.buffer;
  return { dtype, shape, data: usedAtOnce && !resizable && !growable ? value.data : new kind(value.data) };
}

/** The value of each symbol, if the inputs fit. */
function bind({ list, rows }, inputs) {
  const sizes = list.flatMap(({ name, dtype, sizes }, n) =>
    sizes.map((size, dim) =>
      dtype ? [size, inputs[n].shape[dim], `${name}: dimension ${dim}`] : [size, inputs[n], `${name}: the value`]));
  const symbols = new Map();
  for (const [{ min, max, range = [min, max ?? INT64_MAX], binds }, got, what] of sizes) {
    const [least, most] = range.map(exact);
    if (got < least || got > most) {
      const fits = least === most ? least : max === null && got < least ? `${least} or more` : `${least} to ${most}`;
      throw new RangeError(`${what} is ${got}, but this model takes ${fits}.`);
    }
    if (binds && !symbols.has(binds[0])) symbols.set(binds[0], floorDivide(BigInt(got) - BigInt(binds[2]), BigInt(binds[1])));
  }
  const values = evaluate(rows, symbols);
  for (const [{ row }, got, what] of sizes) {
    if (got !== values[row]) throw new RangeError(`${what} is ${got}, but with the other sizes it must be ${values[row]}.`);
  }
  return symbols;
}

function overlap(a, b) {
  if (!ArrayBuffer.isView(a) || !ArrayBuffer.isView(b)) return a === b && a?.length > 0;
  const start = Math.max(a.byteOffset, b.byteOffset);
  return a.buffer === b.buffer && start < Math.min(a.byteOffset + a.byteLength, b.byteOffset + b.byteLength);
}

/** The model was traced with separate arguments, so a write to one would not show in the other. */
function refuseSharedMemory({ inputs: { list }, changed }, values) {
  for (const [n, { name, slot }] of list.entries()) {
    const other = changed.includes(slot) && list.find((_, m) => m !== n && overlap(values[n].data, values[m].data));
    if (other) throw new RangeError(`${name}: the model writes to this argument, but it shares memory with ${other.name}. Pass a copy.`);
  }
}

// Downloads

const UPLOAD_AGAIN = "Upload the whole folder that `etwgpu web` wrote again, and reload.";

/** Passes on each part of a file. No HTTP cache is asked, since it could keep an old or a damaged one. */
async function stream(url, stallSeconds, take) {
  const stop = new AbortController();
  let timer, response;
  async function inTime(step) {
    timer = setTimeout(() => stop.abort(), 1000 * stallSeconds);
    try {
      return await step;
    } catch (error) {
      const why = stop.signal.aborted ? `nothing came for ${stallSeconds} s` : response ? "it was cut off" : error.message;
      throw new Error(`Cannot download ${url}: ${why}. Check the connection, and reload.`);
    } finally {
      clearTimeout(timer);
    }
  }
  if (url.protocol === "file:") throw new Error("A model cannot load from a file. In its folder, run: python -m http.server");
  try {
    response = await inTime(fetch(url, { cache: "no-store", signal: stop.signal }));
    if (!response.ok) throw new Error(`Cannot download ${url}: the server answers ${response.status}. ${UPLOAD_AGAIN}`);
    if (response.headers.get("content-type")?.startsWith("text/html")) {
      throw new Error(`The server answers ${url} with a page, as some do for a missing file. Check the address. ${UPLOAD_AGAIN}`);
    }
    const reader = response.body.getReader();
    for (let part; (part = (await inTime(reader.read())).value); ) take(part);
  } finally {
    stop.abort();
  }
}

async function manifestAt(url, stallSeconds) {
  const parts = [];
  await stream(url, stallSeconds, (part) => parts.push(part));
  const manifest = await new Response(new Blob(parts)).json().catch(() => null);
  if (!manifest?.plans) throw new Error(`${url} is cut off, or is not a model. ${UPLOAD_AGAIN}`);
  if (manifest.version > VERSION) throw new Error(`${url} needs the etwgpu.js that was written with it. Reload without the cache.`);
  return manifest;
}

async function isIntact(bytes, { sha256 }) {
  const digest = new Uint8Array(await crypto.subtle.digest("SHA-256", bytes));
  return Array.from(digest, (byte) => byte.toString(16).padStart(2, "0")).join("") === sha256;
}

/** The checked bytes of one of the manifest's files. A cache that fails is no reason to stop. */
async function download({ base, cache, stallSeconds }, entry, advance = () => {}) {
  const url = new URL(entry.file, base);
  const kept = await cache?.match(url).then((response) => response?.arrayBuffer()).catch(() => null);
  if (kept && (await isIntact(kept, entry))) {
    advance(entry.bytes);
    return new Uint8Array(kept);
  }
  const bytes = new Uint8Array(entry.bytes);
  let length = 0;
  await stream(url, stallSeconds, (part) => {
    if (length + part.length > entry.bytes) throw new Error(`${url} is damaged: it is too long. ${UPLOAD_AGAIN}`);
    bytes.set(part, length);
    length += part.length;
    advance(part.length);
  });
  if (length < entry.bytes) throw new Error(`${url} was cut off at ${length} of ${entry.bytes} bytes. ${UPLOAD_AGAIN}`);
  if (!(await isIntact(bytes, entry))) throw new Error(`${url} is damaged: its checksum is wrong. ${UPLOAD_AGAIN}`);
  await cache?.put(url, new Response(bytes)).catch(() => {});
  return bytes;
}

/** One cache for each model, without the files of its earlier versions. */
async function openCache(url, manifest) {
  const cache = await globalThis.caches?.open(`etwgpu ${url}`);
  const wanted = [...manifest.shards, ...manifest.plans, ...Object.values(manifest.files ?? {})].map(({ file }) => new URL(file, url).href);
  for (const request of (await cache?.keys()) ?? []) if (!wanted.includes(request.url)) await cache.delete(request);
  return cache;
}

// The GPU

class CompileError extends Error {}

const copy = (encoder, from, to) => encoder.copyBufferToBuffer(from, 0, to, 0, Math.min(from.size, to.size));

class Gpu {
  #pipelines = new Map();
  #stagings = [];
  #waits = 0;
  failure = null;

  constructor(device) {
    this.device = device;
    this.lost = device.lost.then(({ message }) => {
      this.failure ??= `The GPU device was lost (${message.replace(/\.$/, "") || "no reason given"}). Load the model again.`;
      return this.failure;
    });
  }

  get isIdle() {
    return !this.#waits;
  }

  buffer(nbytes, usage = GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_SRC) {
    return this.device.createBuffer({ size: roundUp(Math.max(nbytes, 1), 16), usage: usage | GPUBufferUsage.COPY_DST });
  }

  write(buffer, offset, bytes) {
    let whole = bytes;
    if (bytes.length % 4) (whole = new Uint8Array(roundUp(bytes.length, 4))).set(bytes);
    this.device.queue.writeBuffer(buffer, offset, whole);
  }

  /** Submits the command buffers and then the encoder's work, and fills the bytes of each of `reads` from its buffer. */
  async submit(commands, encoder, reads) {
    // One staging buffer takes them all, unless that is more than a buffer may hold.
    const batches = [];
    for (const [buffer, bytes] of reads) {
      if (!(batches.at(-1)?.size + bytes.length <= this.device.limits.maxStorageBufferBindingSize)) batches.push({ size: 0, parts: [] });
      batches.at(-1).parts.push([buffer, bytes, batches.at(-1).size]);
      batches.at(-1).size += roundUp(bytes.length, 8);
    }
    for (const batch of batches) {
      const fitting = this.#stagings.findIndex(({ size }) => size >= batch.size);
      batch.staging = fitting < 0 ? this.buffer(batch.size, GPUBufferUsage.MAP_READ) : this.#stagings.splice(fitting, 1)[0];
      for (const [buffer, bytes, at] of batch.parts) encoder.copyBufferToBuffer(buffer, 0, batch.staging, at, roundUp(bytes.length, 4));
    }
    this.device.queue.submit([...commands, encoder.finish()]);
    for (const { staging, parts, size } of batches) {
      const mapping = this.#map(staging, size);
      // New arrays take their page faults now, while the GPU is still busy.
      for (const [, bytes] of parts) bytes.fill(0);
      await mapping;
      const mapped = new Uint8Array(staging.getMappedRange(0, size));
      for (const [, bytes, at] of parts) bytes.set(mapped.subarray(at, at + bytes.length));
      staging.unmap();
      if (this.#stagings.push(staging) > IDLE_STAGINGS) this.#stagings.shift().destroy();
    }
  }

  async #map(staging, size) {
    let isOver = false;
    const mapping = staging.mapAsync(GPUMapMode.READ, 0, size), until = performance.now() + POLL_MS;
    // Calls that overlap keep the GPU busy, and need no polling.
    this.#waits++;
    this.#pollWhile(() => !isOver && this.#waits === 1 && performance.now() < until).catch(() => {});
    try {
      await mapping;
    } finally {
      isOver = true;
      this.#waits--;
    }
  }

  /** Chromium looks for finished work when a command arrives, or else only after 2 ms. This is the cheapest command with an answer. */
  async #pollWhile(condition) {
    while (condition()) {
      this.device.pushErrorScope("internal");
      await this.device.popErrorScope();
    }
  }

  compile({ source, writes }, hasParams) {
    if (!this.#pipelines.has(source)) {
      const types = [...writes.map((w) => (w ? "storage" : "read-only-storage")), ...(hasParams ? ["uniform"] : [])];
      const entries = types.map((type, binding) => ({ binding, visibility: GPUShaderStage.COMPUTE, buffer: { type } }));
      const group = this.device.createBindGroupLayout({ entries });
      const layout = this.device.createPipelineLayout({ bindGroupLayouts: [group] });
      const module = this.device.createShaderModule({ code: source });
      const made = this.device.createComputePipelineAsync({ layout, compute: { module, entryPoint: "main" } });
      this.#pipelines.set(source, made.then((pipeline) => ({ pipeline, group }), async (error) => {
        const { messages } = await module.getCompilationInfo();
        throw new CompileError(`A shader does not compile: ${messages.find((m) => m.type === "error")?.message ?? error.message}`);
      }));
    }
    return this.#pipelines.get(source);
  }

  /** Runs `work`, and turns WebGPU's silent errors into a rejection. Work that is `immediate` submits all
   * before it first waits, so the question for errors can go with it, and other work can follow at once. */
  async guarded(work, immediate = false) {
    if (this.failure) throw new Error(this.failure);
    const errors = () => Promise.all([0, 1].map(() => this.device.popErrorScope().catch(() => null)));
    this.device.pushErrorScope("validation");
    this.device.pushErrorScope("out-of-memory");
    const working = Promise.allSettled([work()]), asked = immediate && errors();
    const [outcome] = await working;
    const [memory, validation] = await (asked || errors());
    // A read fails just before the device says that it was lost.
    if (outcome.reason?.name === "AbortError") await Promise.race([this.lost, new Promise((go) => setTimeout(go, 1000))]);
    if (this.failure) throw new Error(this.failure);
    if (memory) throw new Error(`The GPU is out of memory. Close other tabs, or use a smaller model. ${memory.message}`);
    if (outcome.status === "rejected") throw outcome.reason;
    if (validation) throw new Error(`The GPU refused the work: ${validation.message}`);
    return outcome.value;
  }
}

/** A result that stays on the GPU, in pages. */
class DeviceTensor {
  constructor(gpu, dtype, shape, pageBytes) {
    const nbytes = countOf(dtype, shape) * ARRAYS[dtype].BYTES_PER_ELEMENT;
    Object.assign(this, { gpu, dtype, shape, pages: [] });
    for (let at = 0; at < nbytes; at += pageBytes) this.pages.push(gpu.buffer(Math.min(nbytes - at, pageBytes)));
  }

  pagesOn(gpu) {
    if (!this.pages) throw new Error("This tensor is disposed.");
    if (gpu !== this.gpu) throw new Error("This tensor belongs to another model. Pass the result of its read().");
    return this.pages;
  }

  read() {
    const { gpu } = this, tensor = tensorOf(this.dtype, this.shape), bytes = bytesOf(tensor.data);
    return gpu.guarded(async () => {
      const pages = this.pagesOn(gpu), size = pages[0]?.size;
      await gpu.submit([], gpu.device.createCommandEncoder(), pages.map((page, n) => [page, bytes.subarray(n * size, (n + 1) * size)]));
      return tensor;
    }, true);
  }

  dispose() {
    for (const page of this.pages ?? []) page.destroy();
    this.pages = null;
  }
}

/** The weights and state that all graphs share. A buffer is made when it is first needed. */
class Store {
  #shared = new Map();
  #wanted = [];
  #states = [];

  constructor(gpu, manifest, seed) {
    Object.assign(this, { gpu, manifest, seed, places: new Map(manifest.places), arrived: 0 });
  }

  /** Bytes that `fill` will bring from the weights. */
  hostCopy(key, offset = 0, nbytes = this.places.get(key)[1]) {
    const bytes = new Uint8Array(nbytes);
    this.#want(key, offset, nbytes, (at, part) => bytes.set(part, at));
    return bytes;
  }

  #want(key, offset, nbytes, put) {
    const [start, length] = this.places.get(key);
    const stop = start + Math.min(offset + nbytes, length);
    this.#wanted.push({ start: start + offset, stop, put });
    return stop;
  }

  /** A holder of the buffer. It is there once `arrived` is `complete`, and is freed when `users` is 0. */
  get({ kind, key, name, offset }, nbytes) {
    const id = kind === "derived" && !key ? {} : JSON.stringify(kind === "state" ? [name, offset] : [kind, key, offset, nbytes]);
    if (!this.#shared.has(id)) {
      let buffer;
      const held = { users: 0, complete: 0, buffer: () => (buffer ??= this.gpu.buffer(nbytes)) };
      this.#shared.set(id, held);
      if (kind === "weight") held.complete = this.#want(key, offset, nbytes, (at, part) => this.gpu.write(held.buffer(), at, part));
      if (kind === "state") {
        held.users++;
        const isSeed = key === this.manifest.seed;
        this.#states.push([held.buffer(), isSeed ? bytesOf(this.seed) : key && this.hostCopy(key, offset, nbytes)]);
      }
    }
    return this.#shared.get(id);
  }

  /** Calls `use` after each weight, and at the end. */
  async fill(fetchShard, use) {
    const { shards } = this.manifest, wanted = this.#wanted.splice(0).sort((a, b) => a.start - b.start);
    let offset = 0, next = shards.length ? fetchShard(shards[0]) : null;
    for (let n = 1; next; n++) {
      const bytes = await next;
      next = n < shards.length ? fetchShard(shards[n]) : null;
      next?.catch(() => {});
      for (const { start, stop, put } of wanted) {
        const first = Math.max(start, offset), last = Math.min(stop, offset + bytes.length);
        if (first >= last) continue;
        if (first > this.arrived && start >= offset) {
          this.arrived = first;
          await use();
        }
        put(first - start, bytes.subarray(first - offset, last - offset));
      }
      offset += bytes.length;
      // Until then, the browser holds a copy of what was written.
      await this.gpu.device.queue.onSubmittedWorkDone();
    }
    this.arrived = Infinity;
    await use();
  }

  reset() {
    const encoder = this.gpu.device.createCommandEncoder();
    for (const [buffer] of this.#states) encoder.clearBuffer(buffer);
    this.gpu.device.queue.submit([encoder.finish()]);
    for (const [buffer, bytes] of this.#states) if (bytes) this.gpu.write(buffer, 0, bytes);
  }
}

/** Plays one plan. */
class Player {
  #buffers = [];
  #groups = new Map();
  #pipelines = new Map();
  #slices = new Map();
  #stages = [{ steps: [] }];
  #sized = null;
  /** If the next call has the sizes of the last: its command buffers, and the staging buffers of its large inputs. */
  #ahead = null;
  #stagings = new Map();
  #held;
  #setup = [];
  /** How many stages of the last call were submitted. */
  #ran = 0;

  constructor(gpu, store, plan) {
    Object.assign(this, { gpu, plan, values: evaluate(plan.rows, new Map()) });
    // The stage from which each row has its value. Only a read-back starts a new one.
    const known = new Map();
    for (const step of plan.steps) {
      if (step.symbol) {
        this.#stages.at(-1).readback = step;
        known.set(step.symbol, this.#stages.push({ steps: [] }) - 1);
      } else this.#stages.at(-1).steps.push(step);
    }
    this.moments = [];
    for (const row of plan.rows) {
      const own = row[0] === "symbol" ? known.get(row[1]) ?? 0 : 0;
      this.moments.push(Math.max(own, ...operandsOf(row).map((earlier) => this.moments[earlier])));
    }
    this.undos = plan.undo ?? [];
    this.dispatches = [...plan.setup, ...plan.steps.filter((step) => !step.symbol), ...this.undos.flat()];
    let words = 0;
    for (const { params } of this.dispatches) {
      if (params.length && !this.#slices.has(`${params}`)) {
        this.#slices.set(`${params}`, { params, at: words });
        words += roundUp(params.length, 64);
      }
    }
    this.words = new Int32Array(words);
    this.params = gpu.buffer(4 * words, GPUBufferUsage.UNIFORM);
    // Only buffers that something uses are wanted, and a derived one is made by the first graph to need it.
    const needed = new Set([...plan.steps, ...this.undos.flat(), ...plan.outputs].flatMap(({ buffers = [] }) => buffers));
    const hold = (n) => {
      const spec = plan.buffers[n];
      if (!["weight", "derived", "state"].includes(spec.kind)) return;
      (this.#held[n] ??= store.get(spec, this.values[spec.nbytes])).users++;
    };
    this.#held = [];
    this.needed = [...needed];
    needed.forEach(hold);
    for (const step of plan.setup.toReversed()) {
      const made = step.buffers.filter((n, at) => plan.shaders[step.shader].writes[at] && this.#held[n]);
      if (!made.some((n) => (this.#held[n].maker ??= this) === this)) continue;
      this.#setup.push(step);
      step.buffers.forEach(hold);
    }
    this.#buffers = plan.buffers.map(({ kind }) => (["input", "output", "scratch", "status"].includes(kind) ? gpu.buffer(16) : null));
    this.status = this.#buffers[plan.buffers.findIndex(({ kind }) => kind === "status")];
    this.#writeParams();
  }

  /** Whether a call submits all its work before it first waits, and never has to be undone. */
  get isImmediate() {
    return this.#stages.length === 1 && !this.undos.length;
  }

  async compile() {
    await Promise.all(this.dispatches.map(async ({ shader, params }) =>
      this.#pipelines.set(shader, await this.gpu.compile(this.plan.shaders[shader], params.length > 0))));
  }

  /** Computes what follows from the weights that have arrived, and frees those that nothing else needs. */
  async setUp(arrived) {
    const isReady = (step) => step?.buffers.every((n) => !this.#held[n] || this.#held[n].complete <= arrived);
    while (isReady(this.#setup.at(-1))) {
      const step = this.#setup.pop(), { shader, params, buffers } = step;
      this.#pipelines.set(shader, await this.gpu.compile(this.plan.shaders[shader], params.length > 0));
      this.#take(buffers);
      this.gpu.device.queue.submit([this.#encode([step])]);
      this.#groups.clear();
      for (const n of buffers) if (this.#held[n] && !--this.#held[n].users) this.#buffers[n].destroy();
    }
    if (arrived === Infinity) {
      this.#take(this.needed);
      if (this.status) await this.#submit([], this.gpu.device.createCommandEncoder(), []);
    }
    return !this.#setup.length;
  }

  #take(buffers) {
    for (const n of buffers) this.#buffers[n] ??= this.#held[n].buffer();
  }

  /** With `keep`, tensors stay on the GPU. */
  async run(inputs, keep) {
    this.#ran = 0;
    const { plan, gpu } = this, symbols = bind(plan.interface, inputs);
    for (const [number, { steps, readback }] of this.#stages.entries()) {
      const repeats = !this.#resize(symbols, number), commands = this.#ahead ?? this.#encodeStage(steps);
      this.#ahead = null;
      if (!number) commands.unshift(...this.#upload(inputs));
      this.#ran++;
      if (gpu.isIdle && commands.length > 1) gpu.device.queue.submit(commands.splice(0, commands.length - 1));
      const encoder = gpu.device.createCommandEncoder();
      if (!readback) {
        const results = plan.outputs.map((port) => this.#result(port, keep));
        for (const [n, port] of plan.outputs.entries()) {
          results[n]?.pages?.forEach((page, at) => copy(encoder, this.#buffers[port.buffers[at]], page));
        }
        const reads = plan.outputs.flatMap((port, n) => (results[n]?.data ? this.#pages(port, results[n]) : []));
        const done = this.#submit(commands, encoder, reads);
        if (repeats) this.#prepareNext(steps, inputs);
        await done;
        return results;
      }
      const word = new BigInt64Array(1);
      await this.#submit(commands, encoder, [[this.#buffers[readback.buffer], bytesOf(word)]]);
      symbols.set(readback.symbol, word[0]);
    }
  }

  /** Takes back what the last call did to the states, the last stage first. */
  undo() {
    const steps = this.undos.slice(0, this.#ran).reverse().flat();
    this.#ran = 0;
    this.gpu.device.queue.submit([this.#encode(steps)]);
  }

  /** Writes the inputs, and gives the command buffer that copies some of them, if one is needed. */
  #upload(inputs) {
    const copies = this.plan.inputs.flatMap((port, n) =>
      (inputs[n] instanceof DeviceTensor && port.buffers.length ? inputs[n].pagesOn(this.gpu) : [])
        .map((page, at) => [page, this.#buffers[port.buffers[at]]]));
    for (const [buffer, bytes] of this.#hostPages(inputs)) {
      const staging = this.#stagings.get(buffer);
      if (staging?.mapState === "mapped") {
        new Uint8Array(staging.getMappedRange()).set(bytes);
        staging.unmap();
        copies.push([staging, buffer]);
      } else this.gpu.write(buffer, 0, bytes);
    }
    if (!copies.length) return [];
    const encoder = this.gpu.device.createCommandEncoder();
    for (const [from, to] of copies) copy(encoder, from, to);
    return [encoder.finish()];
  }

  /** Does now, while the GPU is busy, what a further call of these sizes would begin with. */
  #prepareNext(steps, inputs) {
    const usage = GPUBufferUsage.MAP_WRITE | GPUBufferUsage.COPY_SRC;
    for (const [buffer, { length }] of this.#hostPages(inputs)) {
      if (length < LEAST_STAGED_BYTES || length > MOST_STAGED_BYTES) continue;
      if (!this.#stagings.has(buffer)) this.#stagings.set(buffer, this.gpu.device.createBuffer({ size: roundUp(length, 4), usage }));
      const staging = this.#stagings.get(buffer);
      if (staging.mapState === "unmapped") staging.mapAsync(GPUMapMode.WRITE).catch(() => {});
    }
    this.#ahead = this.#encodeStage(steps);
  }

  #hostPages(inputs) {
    return this.plan.inputs.flatMap((port, n) => (port.dtype && inputs[n].data ? this.#pages(port, inputs[n]) : []));
  }

  /** A number, or a tensor that is yet to be filled. */
  #result(port, keep) {
    if (!port.dtype) return "size" in port ? this.values[port.size] : plain(port);
    const sizes = port.shape.map((row) => this.values[row]);
    const shape = sizes.filter((size, dim) => size !== 1 || !port.optional?.includes(dim - sizes.length));
    return keep ? new DeviceTensor(this.gpu, port.dtype, shape, this.plan.page_bytes) : tensorOf(port.dtype, shape);
  }

  #pages({ buffers }, { data }) {
    const size = this.plan.page_bytes, bytes = bytesOf(data);
    return buffers.map((n, page) => [this.#buffers[n], bytes.subarray(page * size, (page + 1) * size)]).filter(([, part]) => part.length);
  }

  /** Says whether anything changed. */
  #resize(symbols, stage) {
    const { plan, gpu } = this, key = [stage, ...symbols].join();
    if (key === this.#sized) return false;
    this.#ahead = null;
    for (const staging of this.#stagings.values()) staging.destroy();
    this.#stagings.clear();
    const values = evaluate(plan.rows, symbols), fails = (row) => this.moments[row] <= stage && !values[row];
    const broken = plan.checks.find(({ condition }) => fails(condition));
    if (broken) throw new RangeError(filled(broken.message, broken.values.map((row) => values[row])));
    if (plan.guards.some(fails)) {
      throw new RangeError("These inputs are larger than this site was planned for. Export with a maximum for each Dim.");
    }
    for (const [n, { kind, nbytes }] of plan.buffers.entries()) {
      const old = this.#buffers[n];
      if (["input", "output", "scratch"].includes(kind) && values[nbytes] > old.size) {
        // Some room, so that slowly growing inputs seldom need a new buffer.
        this.#buffers[n] = gpu.buffer(Math.min(Number(values[nbytes]) * (symbols.size ? 1.125 : 1), plan.page_bytes));
        const encoder = gpu.device.createCommandEncoder();
        if (stage) encoder.copyBufferToBuffer(old, 0, this.#buffers[n], 0, old.size);
        gpu.device.queue.submit([encoder.finish()]);
        old.destroy();
        this.#groups.clear();
      }
    }
    this.values = values;
    this.#sized = key;
    this.#writeParams();
    return true;
  }

  #writeParams() {
    for (const { params, at } of this.#slices.values()) {
      this.words.set(params.map((row) => Math.min(Math.max(Number(this.values[row]), -(2 ** 31)), 2 ** 31 - 1)), at);
    }
    this.gpu.write(this.params, 0, bytesOf(this.words));
  }

  #group(step) {
    if (!this.#groups.has(step)) {
      const resources = step.buffers.map((n) => ({ buffer: this.#buffers[n] })), slice = this.#slices.get(`${step.params}`);
      if (slice) resources.push({ buffer: this.params, offset: 4 * slice.at, size: 4 * roundUp(step.params.length, 4) });
      const entries = resources.map((resource, binding) => ({ binding, resource }));
      this.#groups.set(step, this.gpu.device.createBindGroup({ layout: this.#pipelines.get(step.shader).group, entries }));
    }
    return this.#groups.get(step);
  }

  #encodeStage(steps) {
    const live = steps.filter(({ groups }) => this.values[groups] > 0), encoder = this.gpu.device.createCommandEncoder();
    if (this.status) encoder.clearBuffer(this.status);
    if (live.length < 2 * FIRST_BATCH) return [this.#encode(live, encoder)];
    return [this.#encode(live.slice(0, FIRST_BATCH), encoder), this.#encode(live.slice(FIRST_BATCH))];
  }

  #encode(steps, encoder = this.gpu.device.createCommandEncoder()) {
    const { values } = this, pass = encoder.beginComputePass();
    for (const step of steps.filter(({ groups }) => values[groups] > 0)) {
      const rows = Math.ceil(values[step.groups] / 65535);
      pass.setPipeline(this.#pipelines.get(step.shader).pipeline);
      pass.setBindGroup(0, this.#group(step));
      pass.dispatchWorkgroups(Math.ceil(values[step.groups] / rows), rows);
    }
    pass.end();
    return encoder.finish();
  }

  /** As `Gpu.submit`, and then throws what the status says. */
  async #submit(commands, encoder, reads) {
    const { values } = this, status = new Uint32Array(4);
    await this.gpu.submit(commands, encoder, this.status ? [...reads, [this.status, bytesOf(status)]] : reads);
    if (status[0]) {
      const fault = this.plan.faults[status[0] - 1], [value] = new BigInt64Array(status.slice(1, 3).buffer);
      throw new RangeError(filled(fault.message, [value, ...fault.values.map((row) => values[row])]));
    }
  }
}

// The model

async function bestAdapter() {
  const adapter = await navigator.gpu?.requestAdapter({ powerPreference: "high-performance" });
  if (adapter) return adapter;
  let advice = "Open the page over https, or from localhost.";
  if (navigator.gpu) advice = "It finds no GPU that it can use. Turn on hardware acceleration in its settings, update the graphics driver, or try another browser.";
  else if (isSecureContext) advice = "Use a current Chrome, Edge, Firefox or Safari.";
  throw new Error(`WebGPU is not available in this browser. ${advice}`);
}

function canRun({ info, features: has, limits: allowed }, { features, language, limits, subgroup = 0, matrices = [] }) {
  const hasShape = ({ terms, sums, m, n, k, lanes }) => info.subgroupMaxSize === lanes && info.subgroupMatrixConfigs?.some((own) =>
    own.componentType === terms && own.resultComponentType === sums && own.M === m && own.N === n && own.K === k);
  return (info.subgroupMinSize ?? 4) >= subgroup && matrices.every(hasShape) &&
    features.every((feature) => has.has(feature)) &&
    language.every((feature) => navigator.gpu.wgslLanguageFeatures?.has(feature)) &&
    Object.entries(limits).every(([limit, least]) => allowed[limit] >= least);
}

/** A device with the plan compiled and the weights on it. */
async function start(manifest, variant, source, seed, onProgress) {
  const adapter = await bestAdapter(), { description, vendor, architecture } = adapter.info;
  const device = await adapter.requestDevice({ requiredFeatures: variant.features, requiredLimits: variant.limits });
  const gpu = new Gpu(device), store = new Store(gpu, manifest, seed);
  const total = [variant, ...manifest.shards].reduce((sum, { bytes }) => sum + bytes, 0);
  let loaded = 0, isOver = false;
  const get = (entry) => download(source, entry, (bytes) => {
    if (isOver) throw new Error("Another download failed.");
    onProgress((loaded += bytes), total);
  });
  try {
    const plans = JSON.parse(new TextDecoder().decode(await get(variant)));
    return await gpu.guarded(async () => {
      const players = plans.map((one) => new Player(gpu, store, one));
      const entries = manifest.methods.flatMap(([, method]) => method.stored);
      const stored = new Map(entries.map(([, entry]) => [entry, entry.key ? store.hostCopy(entry.key) : null]));
      // A later graph may use what an earlier one derives, so it waits for that one.
      async function setUp() {
        for (const player of players) if (!(await player.setUp(store.arrived))) return;
      }
      await Promise.all([store.fill(get, setUp), ...players.map((player) => player.compile())]);
      store.reset();
      return { gpu, store, players, stored, variant, adapter: description || `${vendor} ${architecture}`.trim() || "unnamed adapter" };
    });
  } catch (error) {
    isOver = true;
    device.destroy();
    throw error;
  }
}

/** With the first plan that fits the adapter and compiles. */
async function startBest(manifest, wanted, ...rest) {
  const adapter = await bestAdapter();
  const isWanted = ({ name, fallback }) => (wanted ? name === wanted : !fallback || adapter.info.isFallbackAdapter);
  let failure = new Error(`This site has no plan ${wanted ? `"${wanted}" ` : ""}that this adapter can run.`);
  for (const variant of manifest.plans.filter((one) => isWanted(one) && canRun(adapter, one))) {
    try {
      return await start(manifest, variant, ...rest);
    } catch (error) {
      if (!(error instanceof CompileError)) throw error;
      console.warn(`etwgpu: the plan "${variant.name}" cannot be used. ${error.message}`);
      failure = error;
    }
  }
  throw failure;
}

/** Runs a method's steps. One that fails leaves the states as they were before the first. */
async function play(method, players, slots, keep) {
  const started = [];
  try {
    for (let position = 0; position < method.steps.length; ) {
      const step = method.steps[position++], inputs = step.inputs.map((slot) => slots.get(slot));
      if (!("graph" in step)) {
        for (const [n, input] of inputs.entries()) if (input instanceof DeviceTensor) inputs[n] = await input.read();
      }
      if ("target" in step) {
        if (!(inputs[0].data?.every(Boolean) ?? inputs[0])) position = step.target;
        continue;
      }
      let results = inputs;
      if ("graph" in step) {
        started.push(players[step.graph]);
        results = await players[step.graph].run(inputs, keep);
      } else if (step.item) {
        const [item] = inputs[0].data;
        results = [typeof item === "bigint" ? exact(item) : item];
      }
      step.outputs.forEach((slot, n) => slots.set(slot, results[n]));
    }
  } catch (error) {
    for (const player of started.reverse()) if (player.undos.length) player.undo();
    throw error;
  }
}

export async function load(url, { onProgress = () => {}, plan, seed, cache: useCache = true, stallSeconds = 30 } = {}) {
  const given = new URL(url, globalThis.location?.href);
  const base = given.pathname.endsWith(".json") ? given : new URL(given.pathname.replace(/\/?$/, "/model.json"), given);
  const manifest = await manifestAt(base, stallSeconds), methods = new Map(manifest.methods);
  const source = { base, stallSeconds, cache: useCache ? await openCache(base, manifest).catch(() => null) : null };
  const first = seed == null ? crypto.getRandomValues(new BigInt64Array(1)) : BigInt64Array.of(BigInt(seed));
  const { gpu, store, players, stored, variant, adapter } = await startBest(manifest, plan, source, first, onProgress);
  let queue = Promise.resolve(), queued = 0;

  /** The next in turn need not wait for the results of `immediate` work. */
  function inTurn(work, immediate) {
    if (immediate && !queued) return gpu.guarded(work, true);
    queued++;
    const begun = queue.then(() => ({ result: gpu.guarded(work, immediate) }));
    const result = begun.then(({ result }) => result);
    queue = (immediate ? begun : result).catch(() => {}).then(() => queued--);
    return result;
  }

  async function run(inputs = [], name = methods.size === 1 ? [...methods.keys()][0] : "forward", { onDevice = false } = {}) {
    const method = methods.get(name);
    if (!method) throw new Error(`This model has no method "${name}". Its methods are: ${[...methods.keys()].join(", ")}.`);
    const { list } = method.inputs, names = list.map((input) => input.name), takes = `This method takes (${names.join(", ")})`;
    if (typeof inputs !== "object" || ArrayBuffer.isView(inputs) || (inputs?.shape && !names.includes("shape"))) {
      throw new TypeError(`${takes} in an array, or by name. Wrap a tensor like this: [{ data, shape }].`);
    }
    const keys = Array.isArray(inputs) ? inputs : Object.keys(inputs ?? {});
    if (keys.length !== list.length || !(Array.isArray(inputs) || names.every((key) => keys.includes(key)))) {
      throw new TypeError(`${takes}, but got ${Array.isArray(inputs) ? keys.length : `(${keys.slice(0, 20).join(", ")})`}.`);
    }
    const own = Array.isArray(inputs) ? inputs : names.map((key) => inputs[key]);
    const isImmediate = method.steps.length === 1 && players[method.steps[0].graph]?.isImmediate;
    const isResult = (input) => method.outputs.some(({ slot }) => slot === input.slot);
    const values = list.map((input, n) => converted(input, own[n], isImmediate && !queued && !isResult(input)));
    bind(method.inputs, values);
    refuseSharedMemory(method, own);
    const slots = new Map(list.map(({ slot }, n) => [slot, values[n]]));
    for (const [slot, entry] of method.stored) {
      slots.set(slot, entry.dtype ? tensorOf(entry.dtype, entry.shape, stored.get(entry)) : plain(entry));
    }
    const written = list.find(({ slot }, n) => method.changed.includes(slot) && !own[n].data);
    if (written) throw new TypeError(`${written.name}: the model writes to this argument, so it cannot be on the GPU.`);
    await inTurn(() => play(method, players, slots, onDevice), isImmediate);
    for (const [n, { slot }] of list.entries()) {
      if (!method.changed.includes(slot)) continue;
      const changed = slots.get(slot);
      (changed.data ?? (await changed.read()).data).forEach((value, at) => (own[n].data[at] = value));
    }
    return Object.fromEntries(method.outputs.map(({ name, slot }) => [name, slots.get(slot)]));
  }

  async function sample() {
    if (!manifest.sample) return null;
    const bytes = await download({ base, stallSeconds }, manifest.sample), { method, inputs, outputs } = manifest.sample;
    const read = (side) => Object.fromEntries(side.map(([name, entry]) =>
      [name, entry.dtype ? tensorOf(entry.dtype, entry.shape, bytes.subarray(entry.place[0])) : plain(entry)]));
    return { method, inputs: read(inputs), outputs: read(outputs), half: Boolean(manifest.sample.half) };
  }

  const signature = ({ inputs, outputs }) => ({
    inputs: inputs.list.map(({ name, dtype, sizes }) => ({ name, dtype, shape: sizes.map(({ min, max }) => ({ min, max })) })),
    outputs: outputs.map(({ name, dtype }) => ({ name, dtype })),
  });
  return {
    title: manifest.title, adapter, plan: variant.name, lost: gpu.lost, run, sample,
    chat: manifest.chat, file: (name) => download(source, manifest.files[name]),
    methods: new Map([...methods].map(([name, method]) => [name, signature(method)])),
    reset: () => inTurn(async () => store.reset(), true),
    dispose() {
      gpu.failure ??= "This model is disposed. Load it again.";
      gpu.device.destroy();
    },
  };
}
