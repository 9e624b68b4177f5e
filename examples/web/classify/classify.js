import { $, element, loadModel, reporting } from "./etwgpu-shell.js";

const ready = Promise.all([loadModel(), fetch("labels.json").then((response) => response.json())]);
reporting(() => ready);

/** The middle of the image as bytes. The model itself reorders and normalizes them. */
function pixels(image, side, crop) {
  const context = new OffscreenCanvas(side, side).getContext("2d"), cut = Math.min(image.width, image.height) * crop;
  Object.assign(context, { imageSmoothingQuality: "high", fillStyle: "white" }).fillRect(0, 0, side, side);
  context.drawImage(image, (image.width - cut) / 2, (image.height - cut) / 2, cut, cut, 0, 0, side, side);
  return { data: context.getImageData(0, 0, side, side).data, shape: [side, side, 4] };
}

let latest;

async function classify(file) {
  latest = file;
  const image = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is not an image that this browser can read.`);
  });
  if (file !== latest) return;
  $("#answers").replaceChildren();
  $("#time").textContent = "Looking at it…";
  URL.revokeObjectURL($("img").src);
  Object.assign($("img"), { src: URL.createObjectURL(file), hidden: false });
  $("#drop span").hidden = true;
  const [model, { labels, side, crop }] = await ready, began = performance.now();
  const { shares, classes } = await model.run([pixels(image, side, crop)]);
  if (file !== latest) return;
  $("#time").textContent = `That took ${(performance.now() - began).toFixed(0)} ms.`;
  $("#answers").replaceChildren(...Array.from(shares.data, (value, n) => {
    const cells = [labels[classes.data[n]], Object.assign(element("progress"), { value }), `${(100 * value).toFixed(1)}%`];
    return element("tr", ...cells.map((cell) => element("td", cell)));
  }));
}

const take = (files) => files[0] && reporting(() => classify(files[0]).catch((error) => {
  if (!$("#answers").children.length) $("#time").textContent = "";
  throw error;
}));
$("input").onchange = ({ target }) => take(target.files);
document.onpaste = ({ clipboardData }) => take(clipboardData.files);
document.ondragover = document.ondragleave = document.ondrop = (event) => {
  event.preventDefault();
  $("#drop").classList.toggle("over", event.type === "dragover");
  if (event.type === "drop") take(event.dataTransfer.files);
};
