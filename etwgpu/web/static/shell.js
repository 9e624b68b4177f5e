// For pages of your own.
export * from "./etwgpu-shell.js";
