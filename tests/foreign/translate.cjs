// Answers each line of JSON, a shader and a language, with naga's translation or its complaint.
const { createInterface } = require("node:readline");
const { pathToFileURL } = require("node:url");

import(pathToFileURL(process.argv[2])).then(async (naga) => {
  for await (const line of createInterface({ input: process.stdin })) {
    const { source, to, options } = JSON.parse(line);
    try {
      console.log(JSON.stringify({ text: naga.translate({ from: "wgsl", to, source, options }) }));
    } catch (error) {
      console.log(JSON.stringify({ error: error.formatted ?? error.message }));
    }
  }
});
