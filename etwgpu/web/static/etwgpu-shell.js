// What a page needs around the player: a status line, a progress bar and a place for errors.

import { load } from "./etwgpu.js";

export const $ = (selector) => document.querySelector(selector);

/** Strings become text, never markup. */
export function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

/** Runs `work`, and shows its error if it has one. */
export async function reporting(work) {
  $("#error").hidden = true;
  try {
    return await work();
  } catch (error) {
    Object.assign($("#error"), { textContent: error.message, hidden: false });
  }
}

/** `open` is `load`, or another function with its arguments. */
export async function loadModel(open = load) {
  const bar = $("progress"), megabytes = (bytes) => (bytes / 1e6).toFixed(1);
  $("#status").textContent = "Loading";
  bar.hidden = false;
  try {
    const model = await open("model.json", {
      onProgress(value, max) {
        Object.assign(bar, { max, value });
        $("#status").textContent = value < max ? `Loading: ${megabytes(value)} of ${megabytes(max)} MB` : "Compiling shaders";
      },
    });
    model.lost.then((message) => reporting(() => Promise.reject(new Error(message))));
    $("#status").textContent = `Running on ${model.adapter}, with the ${model.plan} plan.`;
    return model;
  } catch (error) {
    $("#status").textContent = "The model is not loaded.";
    throw error;
  } finally {
    bar.hidden = true;
  }
}
