// Scales and cuts images as transformers' processors do, and finds their places in a prompt.

import { tensor } from "./etwgpu-chat-decoder.js";

const MOST_PIXELS = 2 ** 26;
const MOST_ASPECT = 200;

const sinc = (x) => (x ? Math.sin(Math.PI * x) / (Math.PI * x) : 1);
// The reach of each, and its weight at a distance.
const FILTERS = {
  linear: [1, (x) => 1 - x],
  cubic: [2, (x) => (x < 1 ? (1.5 * x - 2.5) * x * x + 1 : ((2.5 - 0.5 * x) * x - 4) * x + 2)],
  lanczos: [3, (x) => sinc(x) * sinc(x / 3)],
};

/** Upright, and on white. */
async function pixelsOf(source) {
  const name = source?.name ?? "The image";
  const bitmap = await createImageBitmap(source, { colorSpaceConversion: "none" }).catch(() => {
    throw new TypeError(`${name} is no image that this browser can read.`);
  });
  const { width, height } = bitmap;
  if (width * height > MOST_PIXELS || Math.max(width / height, height / width) > MOST_ASPECT) {
    throw new RangeError(`${name} has ${width} x ${height} pixels, which is too large or too narrow. Scale or crop it.`);
  }
  const context = new OffscreenCanvas(width, height).getContext("2d", { willReadFrequently: true });
  context.fillStyle = "white";
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0);
  return context.getImageData(0, 0, width, height);
}

/** Scales the rows to `size` pixels, and gives them as columns. A canvas would use a filter of its own. */
function scaledAndTurned({ data, width, height }, size, [reach, weigh]) {
  const result = new ImageData(height, size), step = width / size, blur = Math.max(step, 1), out = result.data;
  for (let x = 0; x < size; x++) {
    const middle = (x + 0.5) * step, first = Math.max(Math.round(middle - reach * blur), 0);
    const length = Math.min(Math.round(middle + reach * blur), width) - first;
    const weights = Float32Array.from({ length }, (_, n) => weigh(Math.min(Math.abs(first + n + 0.5 - middle) / blur, reach)));
    const total = weights.reduce((sum, weight) => sum + weight);
    for (let y = 0; y < height; y++) {
      for (let channel = 0; channel < 3; channel++) {
        let sum = 0;
        for (let n = 0; n < length; n++) sum += weights[n] * data[4 * (y * width + first + n) + channel];
        out[4 * (x * height + y) + channel] = Math.round(sum / total);
      }
    }
  }
  return result;
}

function resized(image, width, height, { filter }) {
  if (width === image.width && height === image.height) return image;
  return scaledAndTurned(scaledAndTurned(image, width, FILTERS[filter]), height, FILTERS[filter]);
}

/** Writes a rectangle into `target`: each channel in turn, `copies` times. */
function normalize(target, { data, width: stride }, [left, top, width, height], { scale, offset }, copies = 1) {
  let at = 0;
  for (let plane = 0; plane < 3 * copies; plane++) {
    const channel = Math.floor(plane / copies);
    for (let y = top; y < top + height; y++) {
      for (let x = left; x < left + width; x++) target[at++] = data[4 * (y * stride + x) + channel] * scale[channel] + offset[channel];
    }
  }
}

function tileOf(image, rectangle, rules) {
  const [, , width, height] = rectangle, data = new Float32Array(3 * width * height);
  normalize(data, image, rectangle, rules);
  return { inputs: [tensor(data, 3, height, width)], count: rules.tileTokens };
}

/** Each pair of a row and a column, row by row. */
const cells = (down, across) => Array.from({ length: down * across }, (_, n) => [Math.floor(n / across), n % across]);

function roundToEven(x) {
  return x % 1 === 0.5 ? 2 * Math.round(x / 2) : Math.round(x);
}

/** Each gives an image's `tiles`, and the `text` that holds their tokens. */
const CUTS = {
  whole(image, rules) {
    const sides = [image.width, image.height], [across, down] = rules.crop;
    const [width, height] = rules.size.map((size, n) => (rules.keepsShape ? Math.floor(size * sides[n] / Math.min(...sides)) : size));
    const middle = [(width - across) >> 1, (height - down) >> 1, across, down];
    return { tiles: [tileOf(resized(image, width, height, rules), middle, rules)], text: rules.texts["1x1"] };
  },

  /** The last tile shows all of the image. */
  tiles(image, rules) {
    const { longest, side } = rules, aspect = image.width / image.height;
    const even = (size) => Math.max(Math.floor(size) + (Math.floor(size) % 2), 1);
    const [width, height] = aspect >= 1 ? [longest, even(longest / aspect)] : [even(longest * aspect), longest];
    const across = Math.ceil(width / side), down = Math.ceil(height / side);
    const large = resized(resized(image, width, height, rules), across * side, down * side, rules);
    const tiles = cells(down, across).map(([row, column]) => tileOf(large, [column * side, row * side, side, side], rules));
    if (tiles.length > 1) tiles.push(tileOf(resized(large, side, side, rules), [0, 0, side, side], rules));
    return { tiles, text: rules.texts[`${across}x${down}`] };
  },

  /** The tower also takes each patch's row and column, the tokens sorted by window, and in that order each patch's window. */
  grid(image, rules) {
    const { patch, merge, frames, leastPixels, mostPixels } = rules, unit = patch * merge, sides = [image.height, image.width];
    let grid = sides.map((size) => roundToEven(size / unit));
    const area = grid[0] * grid[1] * unit * unit, scaled = (pixels) => sides.map((size) => size * Math.sqrt(pixels / (sides[0] * sides[1])) / unit);
    if (area > mostPixels) grid = scaled(mostPixels).map((size) => Math.max(Math.floor(size), 1));
    else if (area < leastPixels) grid = scaled(leastPixels).map(Math.ceil);
    const [down, across] = grid, fitted = resized(image, across * unit, down * unit, rules), tokens = cells(down, across);
    const places = tokens.flatMap(([row, column]) => cells(merge, merge).map(([y, x]) => [row * merge + y, column * merge + x]));
    const width = 3 * frames * patch * patch, data = new Float32Array(places.length * width);
    places.forEach(([y, x], n) => normalize(data.subarray(n * width), fitted, [x * patch, y * patch, patch, patch], rules, frames));
    const side = rules.window || Math.max(down, across);
    const windows = tokens.map(([row, column]) => Math.floor(row / side) * across + Math.floor(column / side));
    const order = [...windows.keys()].sort((a, b) => windows[a] - windows[b]);
    const ofPatches = order.flatMap((n) => new Array(merge * merge).fill(windows[n]));
    const inputs = [tensor(data, places.length, width), tensor(places.flat(), places.length, 2), tensor(order, order.length), tensor(ofPatches, places.length)];
    return { tiles: [{ inputs, count: tokens.length, grid }], text: rules.mark.repeat(tokens.length) };
  },
};

export class Picture {
  static async of(source, rules) {
    return Object.assign(new Picture(), CUTS[rules.cut](await pixelsOf(source), rules), { rules });
  }
}

/** The prompt of a `text` that has a mark for each of the `images`. */
export function promptWith(images, text, encode) {
  const { mark, token } = images[0].rules, [first, ...rest] = text.split(mark);
  if (rest.length !== images.length) throw new RangeError(`With images, the text must not hold ${mark}.`);
  const tokens = encode(first + rest.map((after, n) => images[n].text + after).join(""));
  const tiles = images.flatMap((image) => image.tiles), count = tiles.reduce((sum, tile) => sum + tile.count, 0);
  if (tokens.filter((one) => one === token).length !== count) throw new RangeError("With images, the text must not hold their tokens.");
  let stop = 0;
  const pictures = tiles.map((tile) => {
    const start = tokens.indexOf(token, stop);
    stop = start + tile.count;
    return { tile, start, stop };
  });
  return { tokens, pictures, rotary: tiles[0].grid && rotaryOf(tokens.length, pictures) };
}

/** A picture's tokens count up by row and by column, and text goes on from the highest position. */
function rotaryOf(length, pictures) {
  const triples = [];
  let position = 0;
  const addText = (stop) => {
    for (; triples.length < stop; position++) triples.push([position, position, position]);
  };
  for (const { start, tile } of pictures) {
    addText(start);
    for (const [row, column] of cells(...tile.grid)) triples.push([position, position + row, position + column]);
    position += Math.max(...tile.grid);
  }
  addText(length);
  return [0, 1, 2].map((axis) => triples.map((triple) => triple[axis]));
}
