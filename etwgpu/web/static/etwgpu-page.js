// Shows a model's signature, and runs its saved sample, or that at another size.

import { $, element, loadModel, reporting } from "./etwgpu-shell.js";

const row = (tag, ...cells) => element("tr", ...cells.map((cell) => element(tag, cell)));
const range = ({ min, max }) => (min === max ? min : `${min} to ${max ?? "any"}`);

function numbers(value) {
  if (!value?.data) return [Number(value)];
  if (!(value.data instanceof Uint16Array) || value.dtype === "uint16") return Array.from(value.data, Number);
  if (value.dtype === "bfloat16") return new Float32Array(Uint32Array.from(value.data, (bits) => bits << 16).buffer);
  return Array.from(value.data, (bits) => {
    const exponent = (bits >> 10) & 31, digits = (bits & 1023) / 1024;
    const size = exponent === 31 ? (digits ? NaN : Infinity) : (Math.min(exponent, 1) + digits) * 2 ** (Math.max(exponent, 1) - 15);
    return bits >> 15 ? -size : size;
  });
}

const firstValues = (value) => Array.from(numbers(value).slice(0, 3), (n) => Number(n.toPrecision(4))).join(", ");

/** Relative, in the L2 norm. */
function difference(ours, theirs) {
  const [a, b] = [ours, theirs].map(numbers);
  let distance = a.length === b.length ? 0 : Infinity, norm = 0;
  for (let n = 0; n < b.length; n++) {
    if (!Object.is(a[n], b[n])) distance += (a[n] - b[n]) ** 2;
    if (Number.isFinite(b[n])) norm += b[n] ** 2;
  }
  return Math.sqrt(distance / (norm || 1));
}

/** Half precision rounds more, wherever it runs. */
function verdict(distance, isHalf) {
  const limit = isHalf ? 1e-2 : 1e-4;
  return distance === 0 ? "the same" : distance <= limit ? "only rounding" : "too large";
}

/** The saved values, repeated or cut to fill another shape. */
function resized(value, shape) {
  if (!value?.data) return shape[0];
  const count = shape.reduce((a, b) => a * b, value.dtype === "complex64" ? 2 : 1), data = new value.data.constructor(count);
  for (let at = 0; value.data.length && at < count; at += value.data.length) data.set(value.data.subarray(0, count - at), at);
  return { data, shape };
}

/** Python's results are known only at the saved sizes. */
async function runSample(model, { method, inputs, outputs, half }, fields) {
  const shapes = Object.entries(inputs).map(([name, value]) => [name, value, fields.get(name).map((field) => Number(field.value))]);
  const isSaved = shapes.every(([, value, shape]) => `${value?.shape ?? value}` === `${shape}`), times = [];
  let results;
  $("#results").replaceChildren();
  $("#time").textContent = "";
  while (times.length < 2 || (times.length < 21 && times.slice(1).reduce((a, b) => a + b) < 1000)) {
    const given = Object.fromEntries(shapes.map(([name, value, shape]) => [name, resized(value, shape)]));
    await model.reset();
    const began = performance.now();
    results = await model.run(given, method);
    times.push(performance.now() - began);
  }
  const rows = Object.entries(results).map(([name, value]) => {
    const distance = difference(value, outputs[name]);
    const compared = isSaved ? [verdict(distance, half || /float16/.test(value?.dtype)), distance.toExponential(1)] : [];
    return row("td", name, value?.shape?.join(" × ") ?? "", firstValues(value), ...compared);
  });
  const header = row("th", "Result", "Shape", "First values", ...(isSaved ? ["Against Python", "Difference"] : []));
  $("#results").replaceChildren(header, ...rows);
  const later = times.slice(1).sort((a, b) => a - b), time = later[later.length >> 1].toFixed(1);
  const note = isSaved ? "" : " The saved values were repeated to fill these sizes, so there is nothing to compare with.";
  $("#time").textContent = `A call takes ${time} ms, as the median of ${later.length}.${note}`;
}

/** Lists the sample's inputs, and gives a field for each of their sizes. Those that can vary are shown. */
function showInputs(signature, inputs) {
  const fields = new Map();
  $("#inputs").append(row("th", "Input", "Shape", "First values"));
  for (const { name, shape } of signature.inputs) {
    const sizes = inputs[name]?.shape ?? [inputs[name]];
    fields.set(name, sizes.map((value, dim) => {
      const { min, max } = shape[dim], ariaLabel = `${name}, dimension ${dim}`;
      return Object.assign(element("input"), { type: "number", required: true, min, max: max ?? "", value, ariaLabel });
    }));
    const parts = fields.get(name).flatMap((field) => [" × ", field.min === field.max ? field.value : field]);
    $("#inputs").append(row("td", name, element("span", ...parts.slice(1)), firstValues(inputs[name])));
  }
  return fields;
}

reporting(async () => {
  const model = await loadModel();
  document.title = $("h1").textContent = model.title;
  for (const [name, { inputs, outputs }] of model.methods) {
    const rows = [
      ...inputs.map(({ name, dtype, shape }) => row("td", "takes", name, dtype ?? "integer", shape.map(range).join(" × "))),
      ...outputs.map(({ name, dtype }) => row("td", "gives", name, dtype ?? "value", "")),
    ];
    $("#signature").append(element("h2", name), Object.assign(element("div", element("table", ...rows)), { className: "wide" }));
  }
  $("#signature").hidden = false;
  const sample = await model.sample(), button = $("#sample button");
  if (!sample) return;
  $("#sample").hidden = false;
  const fields = showInputs(model.methods.get(sample.method), sample.inputs);
  $("#sample").onsubmit = async (event) => {
    event?.preventDefault();
    button.disabled = true;
    await reporting(() => runSample(model, sample, fields));
    button.disabled = false;
  };
  await $("#sample").onsubmit();
});
