// Colours the grey layers that viewer.py packed, and draws one slice of each plane.
"use strict";

const content = JSON.parse(document.getElementById("content").textContent);
const slices = content.planes.map((plane) => plane.start);
const all = (selector) => [...document.querySelectorAll(selector)];
const chosen = (name) => document.querySelector(`[name=${name}]:checked`)?.value;
const CHECKER_MM = 40, SCALE_MM = 50, MARGIN = 6, FOLD_COLOUR = [255, 230, 0];

function interpolate(x, xs, ys) {
  const i = Math.max(1, xs.findIndex((knot, k) => knot >= x || k === xs.length - 1));
  return ys[i - 1] + ((ys[i] - ys[i - 1]) * (x - xs[i - 1])) / (xs[i] - xs[i - 1]);
}

const byCode = (decode) => Array.from({ length: 256 }, (_, code) => decode(code));

function colourMap(stops) {
  const places = stops.map((_, i) => (255 * i) / (stops.length - 1));
  const channels = [1, 3, 5].map((at) => stops.map((stop) => parseInt(stop.slice(at, at + 2), 16)));
  return byCode((code) => channels.map((channel) => interpolate(code, places, channel)));
}

const SEQUENTIAL = colourMap(content.colours.sequential), DIVERGING = colourMap(content.colours.diverging);

function greys() {
  if (!chosen("window")) return byCode((code) => code);
  const [low, high] = chosen("window").split(",").map(Number), { codes, hu } = content.intensity;
  return byCode((code) => 255 * Math.min(1, Math.max(0, (interpolate(code, codes, hu) - low) / (high - low))));
}

function blank(plane) {
  const canvas = Object.assign(document.createElement("canvas"), { width: plane.shape[2], height: plane.shape[1] });
  return canvas.getContext("2d", { willReadFrequently: true });
}

// The current slice of a layer, as a function from a pixel's number to its code.
function layer(index, name) {
  const plane = content.planes[index], strip = plane.layers[name], context = blank(plane);
  const [count, rows, columns] = plane.shape, height = strip.naturalHeight / count;
  context.drawImage(strip, 0, slices[index] * height, strip.naturalWidth, height, 0, 0, columns, rows);
  const { data } = context.getImageData(0, 0, columns, rows);
  return (pixel) => data[4 * pixel];
}

function painted(plane, colourOf) {
  const context = blank(plane), picture = context.createImageData(plane.shape[2], plane.shape[1]);
  for (let pixel = 0; pixel < picture.data.length / 4; pixel++) {
    const [red, green, blue, alpha = 255] = colourOf(pixel);
    picture.data.set([red, green, blue, alpha], 4 * pixel);
  }
  context.putImageData(picture, 0, 0);
  return context.canvas;
}

function alignment(index, when) {
  const plane = content.planes[index], [, rows, columns] = plane.shape, grey = greys(), blend = chosen("blend");
  const fixed = layer(index, "fixed"), moving = layer(index, when);
  const square = (at, count, mm) => Math.floor((at * mm) / count / CHECKER_MM);
  return painted(plane, (pixel) => {
    const first = grey[fixed(pixel)], second = grey[moving(pixel)];
    if (blend === "colour") return [first, second, first];
    const odd = (square(pixel % columns, columns, plane.sizeMm[0]) + square(Math.floor(pixel / columns), rows, plane.sizeMm[1])) % 2;
    const value = blend === "moving" || (blend === "checker" && odd) ? second : first;
    return [value, value, value];
  });
}

function map(index, name) {
  const plane = content.planes[index], grey = greys(), colours = name === "jacobian" ? DIVERGING : SEQUENTIAL;
  const fixed = layer(index, "fixed"), flags = layer(index, "flags"), values = layer(index, name);
  return painted(plane, (pixel) => {
    const under = grey[fixed(pixel)], flag = flags(pixel), code = values(pixel);
    if (name === "slip") return code ? colours[Math.round(((code - 5) * 255) / 250)] : [0.7 * under, 0.7 * under, 0.7 * under];
    if (name === "jacobian" && flag === content.flags.folded) return FOLD_COLOUR;
    const share = flag === content.flags.unseen ? 0.3 : flag ? 0.8 : 0;
    return colours[code].map((channel) => share * channel + (1 - share) * under);
  });
}

function drawGrid(context, index, box) {
  const plane = content.planes[index], grey = greys(), warped = layer(index, "after"), flags = layer(index, "flags");
  context.beginPath();
  plane.lines.forEach(({ shape: [, lines, points], step, codes }, level) => {
    for (let line = 0; line < lines; line++) {
      for (let point = 0; point < points; point++) {
        const along = (point * step + 0.5) / plane.shape[1 + level];
        const across = codes[(slices[index] * lines + line) * points + point] / content.lineUnits;
        const [x, y] = level ? [along, across] : [across, along];
        context[point ? "lineTo" : "moveTo"](box.x + x * box.width, box.y + y * box.height);
      }
    }
  });
  context.strokeStyle = "#ffd23f";
  context.stroke();
  // The lines stay only on the body, and the scan goes beneath them.
  context.globalCompositeOperation = "destination-in";
  context.drawImage(painted(plane, (pixel) => [0, 0, 0, flags(pixel) ? 255 : 0]), box.x, box.y, box.width, box.height);
  context.globalCompositeOperation = "destination-over";
  context.drawImage(painted(plane, (pixel) => Array(3).fill(0.6 * grey[warped(pixel)])), box.x, box.y, box.width, box.height);
  context.globalCompositeOperation = "source-over";
}

// Where the slice lies in its canvas, in CSS pixels, with millimetres as long across as down.
function boxOf(canvas) {
  const [wide, high] = content.planes[canvas.dataset.plane].sizeMm, { clientWidth, clientHeight } = canvas;
  const scale = Math.min((clientWidth - 2 * MARGIN) / wide, (clientHeight - 2 * MARGIN) / high);
  const width = wide * scale, height = high * scale;
  return { x: (clientWidth - width) / 2, y: (clientHeight - height) / 2, width, height, scale };
}

// For a plane's rows (1) or columns (2): the plane that cuts across them, and where its slices lie, from 0 to 1.
function crossing(plane, side) {
  const axis = plane.axes[side], index = content.planes.findIndex((other) => other.axes[0] === axis);
  const other = content.planes[index];
  const places = other.labels.map((_, slice) => {
    const mm = other.firstMm[axis] + slice * other.stepMm[axis] - plane.firstMm[axis];
    const place = (mm / plane.stepMm[axis] + 0.5) / plane.shape[side];
    return axis === 0 ? 1 - place : place; // The head is at the top.
  });
  return { index, places };
}

function annotate(context, canvas, box) {
  const plane = content.planes[canvas.dataset.plane], { clientWidth: width, clientHeight: height } = canvas;
  const write = (text, x, y, align = "center") => {
    context.textAlign = align;
    context.strokeText(text, x, y);
    context.fillText(text, x, y);
  };
  const [row, column] = [1, 2].map((side) => crossing(plane, side)).map(({ index, places }) => places[slices[index]]);
  context.fillStyle = "#6cb8ff";
  for (const x of [0, width - 4]) context.fillRect(x, box.y + row * box.height - 1, 4, 2);
  for (const y of [0, height - 4]) context.fillRect(box.x + column * box.width - 1, y, 2, 4);
  Object.assign(context, { font: "12px system-ui, sans-serif", textBaseline: "middle", fillStyle: "#e6ebf2" });
  Object.assign(context, { strokeStyle: "#000", lineWidth: 3, lineJoin: "round" });
  const sides = [[width / 2, 13], [width - 11, height / 2], [width / 2, height - 11], [11, height / 2]];
  sides.forEach(([x, y], side) => write(plane.letters[side], x, y));
  const mm = SCALE_MM * box.scale > width / 3 ? SCALE_MM / 5 : SCALE_MM;
  context.fillRect(width - 10 - mm * box.scale, height - 9, mm * box.scale, 2);
  write(`${mm} mm`, width - 10, height - 18, "right");
  context.font = "600 13px system-ui, sans-serif";
  const shifted = canvas.dataset.row === "Before" && content.shiftedMm;
  if (canvas.dataset.row !== "Map") write(shifted ? "Before, shifted" : canvas.dataset.row, 8, 14, "left");
}

function draw(canvas) {
  const index = Number(canvas.dataset.plane), row = canvas.dataset.row, box = boxOf(canvas);
  [canvas.width, canvas.height] = [canvas.clientWidth, canvas.clientHeight].map((size) => Math.round(size * devicePixelRatio));
  const context = canvas.getContext("2d"), name = chosen("map") === "stage" ? `stage${chosen("stage")}` : chosen("map");
  context.scale(devicePixelRatio, devicePixelRatio);
  context.imageSmoothingQuality = "high";
  if (row === "Map" && name === "grid") drawGrid(context, index, box);
  else context.drawImage(row === "Map" ? map(index, name) : alignment(index, row.toLowerCase()), box.x, box.y, box.width, box.height);
  annotate(context, canvas, box);
}

function update() {
  for (const part of all("[data-for]")) part.hidden = ![chosen("blend"), chosen("map")].includes(part.dataset.for);
  for (const slider of all("[type=range]")) slider.value = slices[slider.dataset.plane];
  for (const label of all("output")) label.value = content.planes[label.dataset.plane].labels[slices[label.dataset.plane]];
  all("canvas").forEach(draw);
}

function goTo({ target: canvas, offsetX, offsetY }) {
  const box = boxOf(canvas);
  [(offsetY - box.y) / box.height, (offsetX - box.x) / box.width].forEach((wanted, side) => {
    const { index, places } = crossing(content.planes[canvas.dataset.plane], side + 1);
    const misses = places.map((place) => Math.abs(place - wanted));
    slices[index] = misses.indexOf(Math.min(...misses));
  });
  update();
}

async function start() {
  for (const plane of content.planes) {
    for (const [name, src] of Object.entries(plane.layers)) {
      await new Promise((onload) => (plane.layers[name] = Object.assign(new Image(), { onload, src })));
    }
    for (const lines of plane.lines) {
      lines.codes = new Int16Array(Uint8Array.from(atob(lines.codes), (letter) => letter.charCodeAt(0)).buffer);
    }
  }
  addEventListener("input", ({ target }) => {
    if (target.type === "range") slices[target.dataset.plane] = target.valueAsNumber;
    update();
  });
  addEventListener("resize", update);
  for (const canvas of all("canvas")) canvas.addEventListener("click", goTo);
  update();
  document.body.dataset.drawn = "";
}

start();
