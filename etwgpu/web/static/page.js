// Shows a model's signature, and runs its saved sample.

import { $, element, loadModel, reporting } from "./shell.js";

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

async function runSample(model, { method, inputs, outputs }) {
  const times = [];
  let results;
  while (times.length < 2 || (times.length < 21 && times.slice(1).reduce((a, b) => a + b) < 1000)) {
    const copies = structuredClone(inputs);
    await model.reset();
    const began = performance.now();
    results = await model.run(copies, method);
    times.push(performance.now() - began);
  }
  const rows = Object.entries(results).map(([name, value]) => {
    const first = Array.from(numbers(value).slice(0, 3), (n) => Number(n.toPrecision(4))).join(", ");
    return row("td", name, value?.shape?.join(" × ") ?? "", first, difference(value, outputs[name]).toExponential(1));
  });
  $("#results").replaceChildren(row("th", "Result", "Shape", "First values", "Difference from Python"), ...rows);
  const later = times.slice(1).sort((a, b) => a - b);
  $("#time").textContent = `A call takes ${later[later.length >> 1].toFixed(1)} ms, as the median of ${later.length}.`;
}

reporting(async () => {
  const model = await loadModel();
  document.title = $("h1").textContent = model.title;
  for (const [name, { inputs, outputs }] of model.methods) {
    const rows = [
      ...inputs.map(({ name, dtype, shape }) => row("td", "takes", name, dtype ?? "integer", shape.map(range).join(" × "))),
      ...outputs.map(({ name, dtype }) => row("td", "gives", name, dtype ?? "value", "")),
    ];
    $("#signature").append(element("h2", name), element("table", ...rows));
  }
  $("#signature").hidden = false;
  const sample = await model.sample(), button = $("#sample button");
  if (!sample) return;
  $("#sample").hidden = false;
  button.onclick = async () => {
    button.disabled = true;
    await reporting(() => runSample(model, sample));
    button.disabled = false;
  };
  await button.onclick();
});
