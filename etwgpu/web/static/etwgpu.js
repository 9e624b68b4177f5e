// Plays the plans that `etwgpu web` writes. It knows buffers, pipelines and size expressions, and no ops.
// Its types are in etwgpu.d.ts.

const VERSION = 2;
const ARRAYS = {
  float32: Float32Array, float16: globalThis.Float16Array ?? Uint16Array, bfloat16: Uint16Array,
  complex64: Float32Array, bool: Uint8Array, int8: Int8Array, uint8: Uint8Array, int16: Int16Array,
  uint16: Uint16Array, int32: Int32Array, uint32: Uint32Array, int64: BigInt64Array,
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

function converted({ name, dtype, sizes }, value) {
  if (!dtype) {
    if (typeof value === "bigint") return exact(value);
    if (!Number.isInteger(value)) throw new TypeError(`${name}: expected an integer, but got ${typeof value}.`);
    if (!Number.isSafeInteger(value)) throw new RangeError(`${name}: a Number as large as ${value} is not exact. Pass a BigInt.`);
    return value;
  }
  if (!value?.data || !Array.isArray(value.shape) || !value.shape.every(Number.isInteger)) {
    throw new TypeError(`${name}: expected a tensor, as { data, shape }.`);
  }
  const kind = ARRAYS[dtype], shape = [...value.shape];
  if (shape.length !== sizes.length) {
    throw new RangeError(`${name}: the shape is [${shape}], but this model takes ${sizes.length} dimensions.`);
  }
  const isBits = kind === Uint16Array && dtype !== "uint16";
  if (!(value.data instanceof kind) && (isBits || !Array.isArray(value.data))) {
    throw new TypeError(`${name}: ${dtype} takes a ${kind.name}, but got a ${value.data.constructor.name}.`);
  }
  if (value.data.length !== countOf(dtype, shape)) {
    throw new RangeError(`${name}: the shape [${shape}] does not fit ${value.data.length} elements.`);
  }
  // A copy, since the call may have to wait for its turn.
  const data = value.data instanceof kind ? value.data.slice() : kind.from(value.data, dtype === "int64" ? BigInt : Number);
  return { dtype, shape, data };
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

async function fetched(url) {
  let response;
  try {
    response = await fetch(url);
  } catch (error) {
    throw new Error(`Cannot download ${url}: ${error.message}.`);
  }
  if (!response.ok) throw new Error(`Cannot download ${url}: the server answers ${response.status}.`);
  return response;
}

async function isIntact(bytes, { sha256 }) {
  const digest = new Uint8Array(await crypto.subtle.digest("SHA-256", bytes));
  return Array.from(digest, (byte) => byte.toString(16).padStart(2, "0")).join("") === sha256;
}

/** The checked bytes of one of the manifest's files. A cache that fails is no reason to stop. */
async function download(base, entry, cache, advance = () => {}) {
  const url = new URL(entry.file, base);
  const kept = await cache?.match(url).then((response) => response?.arrayBuffer()).catch(() => null);
  if (kept && (await isIntact(kept, entry))) {
    advance(entry.bytes);
    return new Uint8Array(kept);
  }
  const reader = (await fetched(url)).body.getReader(), bytes = new Uint8Array(entry.bytes);
  let length = 0;
  for (let part; (part = (await reader.read().catch(() => ({}))).value); length += part.length) {
    if (length + part.length > entry.bytes) throw new Error(`${url} is damaged: it is too long.`);
    bytes.set(part, length);
    advance(part.length);
  }
  if (length < entry.bytes) throw new Error(`The download of ${url} was cut off at ${length} of ${entry.bytes} bytes.`);
  if (!(await isIntact(bytes, entry))) throw new Error(`${url} is damaged: its checksum is wrong.`);
  await cache?.put(url, new Response(bytes)).catch(() => {});
  return bytes;
}

/** One cache for each model, without the files of its earlier versions. */
async function openCache(url, manifest) {
  const cache = await globalThis.caches?.open(`etwgpu ${url}`);
  const wanted = [...manifest.shards, ...manifest.plans].map(({ file }) => new URL(file, url).href);
  for (const request of (await cache?.keys()) ?? []) if (!wanted.includes(request.url)) await cache.delete(request);
  return cache;
}

// The GPU

class Gpu {
  #pipelines = new Map();
  failure = null;

  constructor(device) {
    this.device = device;
    this.lost = device.lost.then(({ message }) => {
      this.failure ??= `The GPU device was lost (${message.replace(/\.$/, "") || "no reason given"}). Load the model again.`;
      return this.failure;
    });
  }

  buffer(nbytes, usage = GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_SRC) {
    return this.device.createBuffer({ size: roundUp(Math.max(nbytes, 1), 16), usage: usage | GPUBufferUsage.COPY_DST });
  }

  write(buffer, offset, bytes) {
    let whole = bytes;
    if (bytes.length % 4) (whole = new Uint8Array(roundUp(bytes.length, 4))).set(bytes);
    this.device.queue.writeBuffer(buffer, offset, whole);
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
        throw new Error(`A shader does not compile: ${messages.find((m) => m.type === "error")?.message ?? error.message}`);
      }));
    }
    return this.#pipelines.get(source);
  }

  /** Runs `work`, and turns WebGPU's silent errors into a rejection. */
  async guarded(work) {
    if (this.failure) throw new Error(this.failure);
    this.device.pushErrorScope("validation");
    this.device.pushErrorScope("out-of-memory");
    const [outcome] = await Promise.allSettled([work()]);
    const [memory, validation] = await Promise.all([0, 1].map(() => this.device.popErrorScope().catch(() => null)));
    // A read fails just before the device says that it was lost.
    if (outcome.reason?.name === "AbortError") await Promise.race([this.lost, new Promise((go) => setTimeout(go, 1000))]);
    if (this.failure) throw new Error(this.failure);
    if (memory) throw new Error(`The GPU is out of memory: ${memory.message}`);
    if (outcome.status === "rejected") throw outcome.reason;
    if (validation) throw new Error(`The GPU refused the work: ${validation.message}`);
    return outcome.value;
  }
}

/** The weights and state that all graphs share. */
class Store {
  #shared = new Map();
  #made = 0;
  #wanted = [];
  #states = [];

  constructor(gpu, manifest, seed) {
    Object.assign(this, { gpu, manifest, seed, places: new Map(manifest.places) });
  }

  /** Bytes that `fill` will bring from the weights. */
  hostCopy(key, offset = 0, nbytes = this.places.get(key)[1]) {
    const bytes = new Uint8Array(nbytes);
    this.#want(key, offset, nbytes, (at, part) => bytes.set(part, at));
    return bytes;
  }

  #want(key, offset, nbytes, put) {
    const [start, length] = this.places.get(key);
    this.#wanted.push({ start: start + offset, stop: start + Math.min(offset + nbytes, length), put });
  }

  get({ kind, key, name, offset }, nbytes) {
    const id = JSON.stringify(kind === "state" ? [name, offset] : kind === "weight" ? [key, offset, nbytes] : this.#made++);
    if (!this.#shared.has(id)) {
      const buffer = this.gpu.buffer(nbytes);
      this.#shared.set(id, buffer);
      if (kind === "weight") this.#want(key, offset, nbytes, (at, part) => this.gpu.write(buffer, at, part));
      if (kind === "state") {
        const isSeed = key === this.manifest.seed;
        this.#states.push([buffer, isSeed ? bytesOf(this.seed) : key && this.hostCopy(key, offset, nbytes)]);
      }
    }
    return this.#shared.get(id);
  }

  async fill(fetchShard) {
    const { shards } = this.manifest;
    let offset = 0, next = shards.length ? fetchShard(shards[0]) : null;
    for (let n = 1; next; n++) {
      const bytes = await next;
      next = n < shards.length ? fetchShard(shards[n]) : null;
      for (const { start, stop, put } of this.#wanted) {
        const first = Math.max(start, offset), last = Math.min(stop, offset + bytes.length);
        if (first < last) put(first - start, bytes.subarray(first - offset, last - offset));
      }
      offset += bytes.length;
    }
    this.#wanted = [];
  }

  reset() {
    const encoder = this.gpu.device.createCommandEncoder();
    for (const [buffer] of this.#states) encoder.clearBuffer(buffer);
    this.gpu.device.queue.submit([encoder.finish()]);
    for (const [buffer, bytes] of this.#states) if (bytes) this.gpu.write(buffer, 0, bytes);
  }

  /** Frees what only the setup needed. */
  keep(buffers) {
    for (const [id, buffer] of this.#shared) {
      if (!buffers.has(buffer) && !this.#states.some(([state]) => state === buffer)) {
        buffer.destroy();
        this.#shared.delete(id);
      }
    }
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
  #staging = null;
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
    this.#buffers = plan.buffers.map((spec) =>
      ["weight", "derived", "state"].includes(spec.kind) ? store.get(spec, this.values[spec.nbytes]) : gpu.buffer(16));
    this.status = this.#buffers[plan.buffers.findIndex(({ kind }) => kind === "status")];
  }

  async compile() {
    await Promise.all(this.dispatches.map(async ({ shader, params }) =>
      this.#pipelines.set(shader, await this.gpu.compile(this.plan.shaders[shader], params.length > 0))));
  }

  /** Computes what follows from the weights alone. Gives the buffers that calls use. */
  async setUp() {
    this.#writeParams();
    if (this.plan.setup.length) await this.#submit(this.plan.setup, []);
    this.#groups.clear();
    const users = [...this.plan.steps, ...this.undos.flat(), ...this.plan.outputs];
    return users.flatMap(({ buffers = [] }) => buffers.map((n) => this.#buffers[n]));
  }

  async run(inputs) {
    this.#ran = 0;
    const { plan } = this, symbols = bind(plan.interface, inputs);
    for (const [number, { steps, readback }] of this.#stages.entries()) {
      this.#resize(symbols, number);
      for (const [n, port] of number ? [] : plan.inputs.entries()) {
        for (const [buffer, bytes] of port.dtype ? this.#pages(port, inputs[n]) : []) this.gpu.write(buffer, 0, bytes);
      }
      if (!readback) {
        const results = plan.outputs.map((port) => this.#result(port));
        this.#ran++;
        await this.#submit(steps, plan.outputs.flatMap((port, n) => (port.dtype ? this.#pages(port, results[n]) : [])));
        return results;
      }
      const word = new BigInt64Array(1);
      this.#ran++;
      await this.#submit(steps, [[this.#buffers[readback.buffer], bytesOf(word)]]);
      symbols.set(readback.symbol, word[0]);
    }
  }

  /** Takes back what the last call did to the states, the last stage first. */
  undo() {
    const steps = this.undos.slice(0, this.#ran).reverse().flat(), encoder = this.gpu.device.createCommandEncoder();
    this.#ran = 0;
    this.#encode(encoder, steps);
    this.gpu.device.queue.submit([encoder.finish()]);
  }

  /** A number, or a tensor that is yet to be filled. */
  #result(port) {
    if (!port.dtype) return "size" in port ? this.values[port.size] : plain(port);
    const sizes = port.shape.map((row) => this.values[row]);
    return tensorOf(port.dtype, sizes.filter((size, dim) => size !== 1 || !port.optional?.includes(dim - sizes.length)));
  }

  #pages({ buffers }, { data }) {
    const size = this.plan.page_bytes, bytes = bytesOf(data);
    return buffers.map((n, page) => [this.#buffers[n], bytes.subarray(page * size, (page + 1) * size)]).filter(([, part]) => part.length);
  }

  #resize(symbols, stage) {
    const { plan, gpu } = this, key = [stage, ...symbols].join();
    if (key === this.#sized) return;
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

  #encode(encoder, steps) {
    const { values } = this, pass = encoder.beginComputePass();
    for (const step of steps.filter(({ groups }) => values[groups] > 0)) {
      const rows = Math.ceil(values[step.groups] / 65535);
      pass.setPipeline(this.#pipelines.get(step.shader).pipeline);
      pass.setBindGroup(0, this.#group(step));
      pass.dispatchWorkgroups(Math.ceil(values[step.groups] / rows), rows);
    }
    pass.end();
  }

  /** Runs the steps, and fills the bytes of each of `reads` from its buffer. */
  async #submit(steps, reads) {
    const { gpu, values } = this, encoder = gpu.device.createCommandEncoder(), status = new Uint32Array(4);
    if (this.status) encoder.clearBuffer(this.status);
    this.#encode(encoder, steps);
    const all = this.status ? [...reads, [this.status, bytesOf(status)]] : reads;
    // One staging buffer takes them all, unless that is more than a buffer may hold.
    const batches = [{ size: 0, parts: [] }];
    for (const [buffer, bytes] of all) {
      if (batches.at(-1).size + bytes.length > this.plan.page_bytes) batches.push({ size: 0, parts: [] });
      batches.at(-1).parts.push([buffer, bytes, batches.at(-1).size]);
      batches.at(-1).size += roundUp(bytes.length, 8);
    }
    if ((this.#staging?.size ?? -1) < batches[0].size) {
      this.#staging?.destroy();
      this.#staging = gpu.buffer(batches[0].size, GPUBufferUsage.MAP_READ);
    }
    const stagings = batches.map(({ size }, n) => (n ? gpu.buffer(size, GPUBufferUsage.MAP_READ) : this.#staging));
    for (const [n, { parts }] of batches.entries()) {
      for (const [buffer, bytes, at] of parts) encoder.copyBufferToBuffer(buffer, 0, stagings[n], at, roundUp(bytes.length, 4));
    }
    gpu.device.queue.submit([encoder.finish()]);
    for (const [n, staging] of stagings.entries()) {
      await staging.mapAsync(GPUMapMode.READ);
      const mapped = new Uint8Array(staging.getMappedRange());
      for (const [, bytes, at] of batches[n].parts) bytes.set(mapped.subarray(at, at + bytes.length));
      if (n) staging.destroy();
      else staging.unmap();
    }
    if (status[0]) {
      const fault = this.plan.faults[status[0] - 1], [value] = new BigInt64Array(status.slice(1, 3).buffer);
      throw new RangeError(filled(fault.message, [value, ...fault.values.map((row) => values[row])]));
    }
  }
}

// The model

async function chooseDevice(manifest, wanted) {
  const adapter = await navigator.gpu?.requestAdapter({ powerPreference: "high-performance" });
  if (!adapter) {
    const why = navigator.gpu ? "it finds no GPU that it can use" : isSecureContext ? "use a current Chrome, Edge, Firefox or Safari" : "open the page over https or from localhost";
    throw new Error(`WebGPU is not available in this browser: ${why}.`);
  }
  const variant = manifest.plans.find(({ name, features, language, limits, subgroup, fallback }) =>
    (wanted ? name === wanted : !fallback || adapter.info.isFallbackAdapter) &&
    (adapter.info.subgroupMinSize ?? 4) >= (subgroup ?? 0) &&
    features.every((feature) => adapter.features.has(feature)) &&
    language.every((feature) => navigator.gpu.wgslLanguageFeatures?.has(feature)) &&
    Object.entries(limits).every(([limit, least]) => adapter.limits[limit] >= least));
  if (!variant) throw new Error(`This site has no plan ${wanted ? `"${wanted}" ` : ""}that this adapter can run.`);
  const device = await adapter.requestDevice({ requiredFeatures: variant.features, requiredLimits: variant.limits });
  const { description, vendor, architecture } = adapter.info;
  return { device, variant, name: description || `${vendor} ${architecture}`.trim() || "unnamed adapter" };
}

/** Runs a method's steps. One that fails leaves the states as they were before the first. */
async function play(method, players, slots) {
  const started = [];
  try {
    for (let position = 0; position < method.steps.length; ) {
      const step = method.steps[position++], inputs = step.inputs.map((slot) => slots.get(slot));
      if ("target" in step) {
        if (!(inputs[0].data?.every(Boolean) ?? inputs[0])) position = step.target;
        continue;
      }
      let results = inputs;
      if ("graph" in step) {
        started.push(players[step.graph]);
        results = await players[step.graph].run(inputs);
      } else if (step.item) {
        const [item] = inputs[0].data;
        results = [typeof item === "bigint" ? exact(item) : item];
      }
      step.outputs.forEach((slot, n) => slots.set(slot, results[n]));
    }
  } catch (error) {
    for (const player of started.reverse()) player.undo();
    throw error;
  }
}

export async function load(url, { onProgress = () => {}, plan, seed, cache: useCache = true } = {}) {
  const given = new URL(url, globalThis.location?.href);
  const base = given.pathname.endsWith(".json") ? given : new URL(given.pathname.replace(/\/?$/, "/model.json"), given);
  const manifest = await (await fetched(base)).json().catch(() => null);
  if (!manifest?.plans) throw new Error(`${base} is cut off, or is not from \`etwgpu web\`.`);
  if (manifest.version > VERSION) throw new Error(`${base} needs the etwgpu.js that was written with it.`);
  const { device, variant, name: adapter } = await chooseDevice(manifest, plan);
  const first = seed == null ? crypto.getRandomValues(new BigInt64Array(1)) : BigInt64Array.of(BigInt(seed));
  const gpu = new Gpu(device), store = new Store(gpu, manifest, first), methods = new Map(manifest.methods);
  let players, stored, loaded = 0, queue = Promise.resolve();
  try {
    const cache = useCache ? await openCache(base, manifest).catch(() => null) : null;
    const total = manifest.shards.reduce((sum, { bytes }) => sum + bytes, variant.bytes);
    const get = (entry) => download(base, entry, cache, (bytes) => onProgress((loaded += bytes), total));
    const plans = JSON.parse(new TextDecoder().decode(await get(variant)));
    await gpu.guarded(async () => {
      players = plans.map((one) => new Player(gpu, store, one));
      const entries = [...methods.values()].flatMap((method) => method.stored);
      stored = new Map(entries.map(([, entry]) => [entry, entry.key ? store.hostCopy(entry.key) : null]));
      await Promise.all([store.fill(get), ...players.map((player) => player.compile())]);
      store.reset();
      const used = [];
      for (const player of players) used.push(await player.setUp());
      store.keep(new Set(used.flat()));
    });
  } catch (error) {
    device.destroy();
    throw error;
  }

  function inTurn(work) {
    const result = queue.then(() => gpu.guarded(work));
    queue = result.catch(() => {});
    return result;
  }

  async function run(inputs = [], name = methods.size === 1 ? [...methods.keys()][0] : "forward") {
    const method = methods.get(name);
    if (!method) throw new Error(`This model has no method "${name}". Its methods are: ${[...methods.keys()].join(", ")}.`);
    const { list } = method.inputs, names = list.map((input) => input.name), keys = Object.keys(inputs);
    if (keys.length !== list.length || !(Array.isArray(inputs) || names.every((key) => keys.includes(key)))) {
      throw new TypeError(`This method takes (${names.join(", ")}), but got ${Array.isArray(inputs) ? keys.length : `(${keys.join(", ")})`}.`);
    }
    const own = Array.isArray(inputs) ? inputs : names.map((key) => inputs[key]);
    const values = list.map((input, n) => converted(input, own[n]));
    bind(method.inputs, values);
    refuseSharedMemory(method, own);
    const slots = new Map(list.map(({ slot }, n) => [slot, values[n]]));
    for (const [slot, entry] of method.stored) {
      slots.set(slot, entry.dtype ? tensorOf(entry.dtype, entry.shape, stored.get(entry)) : plain(entry));
    }
    await inTurn(() => play(method, players, slots));
    for (const [n, { slot }] of list.entries()) {
      if (method.changed.includes(slot)) slots.get(slot).data.forEach((value, at) => (own[n].data[at] = value));
    }
    return Object.fromEntries(method.outputs.map(({ name, slot }) => [name, slots.get(slot)]));
  }

  async function sample() {
    if (!manifest.sample) return null;
    const bytes = await download(base, manifest.sample), { method, inputs, outputs } = manifest.sample;
    const read = (side) => Object.fromEntries(side.map(([name, entry]) =>
      [name, entry.dtype ? tensorOf(entry.dtype, entry.shape, bytes.subarray(entry.place[0])) : plain(entry)]));
    return { method, inputs: read(inputs), outputs: read(outputs) };
  }

  const signature = ({ inputs, outputs }) => ({
    inputs: inputs.list.map(({ name, dtype, sizes }) => ({ name, dtype, shape: sizes.map(({ min, max }) => ({ min, max })) })),
    outputs: outputs.map(({ name, dtype }) => ({ name, dtype })),
  });
  return {
    title: manifest.title, adapter, plan: variant.name, lost: gpu.lost, run, sample,
    methods: new Map([...methods].map(([name, method]) => [name, signature(method)])),
    reset: () => inTurn(async () => store.reset()),
    dispose() {
      gpu.failure ??= "This model is disposed. Load it again.";
      device.destroy();
    },
  };
}
