// The map: each pool's memory in address order, wrapped into rows.

const ROWS = 12;
const MOST_ROWS = 24;
const ROW_HEIGHT = 20;
const ROW_GAP = 3;

// The cell that the slider or a tap has picked, by its index among those of all pools.
let pickedCell = null;
let pickCell = null;

// Allocators share the first one's scale, so that they compare by area, unless that takes many rows.
function rowBytesOf({ view, moment }) {
  return Math.max(1, mapOf(views[0], moment).reserved / ROWS, mapOf(view, moment).reserved / MOST_ROWS);
}

// Gives names to the items of each cell, and adds the address of the range that it is in.
function cellsOf(pool) {
  let range;
  return pool.cells.map(([kind, size, bytes, lane, group, begins]) => {
    range = begins ?? range;
    return { kind: kind ?? "mixed", size, bytes, lane, group, begins, range };
  });
}

function fillMap({ view, moment }) {
  const map = mapOf(view, moment);
  const cells = map.pools.flatMap(cellsOf);
  byId("map-title").replaceChildren(`Map of memory${atMoment(moment)} `, quiet(`${nameOf(view)}, ${size(map.reserved - map.spilled)} reserved`));
  byId("map-hint").textContent = sentences(
    moment.place && `After call ${number(moment.call)}, at ${moment.place}.`,
    moment.refusal && isReplayed(view) && "This replay leaves out the refused request.",
    map.spilled > 0 && `Another ${size(map.spilled)} has spilled to the host, and is drawn too.`,
    moment.asleep.length > 0 && `Asleep, and not counted here: ${moment.asleep.map(([pool, bytes]) => `${size(bytes)} in ${pool ?? "the general pool"}`).join(", ")}.`,
    cells.length > 0 && `A row is ${size(rowBytesOf({ view, moment }))}, and a thin rule begins a range of addresses.`,
    cells.some((cell) => cell.kind === "mixed") && "Short neighbours are merged, and drawn as full as they are.",
    cells.length > 0 && "Point at a block, tap it or use the slider for its details.",
  );
  byId("map").replaceChildren(
    ...map.pools.flatMap((pool) => {
      const facts = `${size(pool.reserved)} in ${counted(pool.regions, "range")}`;
      return [element("h3", {}, pool.name ?? "General pool", " ", quiet(facts)), element("canvas", { role: "img", ariaLabel: `Map of ${facts}` })];
    }),
  );
  const mark = (at) => {
    pickedCell = at;
    drawMap({ view, moment });
  };
  pickedCell = null;
  pickCell = fillScrubber("map-scrubber", { noun: "block or hole", steps: cells.length, describe: (at) => describeCell(cells[at], moment), mark });
  fillMapKey(map, cells, moment);
}

function drawMap({ view, moment }) {
  const canvases = byId("map").querySelectorAll("canvas");
  let firstCell = 0;
  mapOf(view, moment).pools.forEach((pool, at) => {
    drawPool(canvases[at], pool, { firstCell, moment, bytesPerRow: rowBytesOf({ view, moment }) });
    firstCell += pool.cells.length;
  });
}

function drawPool(canvas, pool, { firstCell, moment, bytesPerRow }) {
  const [cells, width] = [cellsOf(pool), canvas.clientWidth];
  if (width === 0) return;
  const height = Math.ceil(pool.reserved / bytesPerRow - 1e-9) * (ROW_HEIGHT + ROW_GAP);
  Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
  canvas.style.height = `${height}px`;
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);

  // `from` and `to` are pixels along the rows laid end to end.
  const colours = {};
  const paint = (from, to, colour, top = 0, tall = ROW_HEIGHT) => {
    context.fillStyle = colours[colour] ??= colourValue(colour);
    for (let row = Math.floor(from / width); row * width < to; row++) {
      context.fillRect(from - row * width, row * (ROW_HEIGHT + ROW_GAP) + top, to - from, tall);
    }
  };
  const edges = [0];
  cells.forEach((cell, at) => edges.push(edges[at] + (cell.size / bytesPerRow) * width));
  cells.forEach((cell, at) => {
    const [from, to] = [edges[at], edges[at + 1]];
    // Each cell reaches under the next, or the background would show through shared pixels.
    const end = Math.min(to + 1, edges.at(-1));
    paint(from, end, cell.kind === "live" ? ownerColour(cell, moment) : (WASTE[cell.kind] ?? WASTE.hole).colour);
    if (cell.kind === "mixed") {
      const tall = (cell.bytes / cell.size) * ROW_HEIGHT;
      paint(from, end, "other-owners", ROW_HEIGHT - tall, tall);
    }
    if (cell.kind === "live" && cell.size > cell.bytes) {
      paint(from + ((to - from) * cell.bytes) / cell.size, to, WASTE.rounding.colour);
    }
    if (to - from >= 4) paint(Math.round(from), Math.round(from) + 1, cell.begins ? "text" : "card");
  });
  const picked = pickedCell == null ? -1 : pickedCell - firstCell;
  if (cells[picked]) {
    const [from, to] = [edges[picked], Math.max(edges[picked + 1], edges[picked] + 3)];
    [0, ROW_HEIGHT - 3].forEach((top) => paint(from, to, "text", top, 3));
  }

  const cellAt = ({ offsetX, offsetY }) => {
    const along = Math.floor(offsetY / (ROW_HEIGHT + ROW_GAP)) * width + offsetX;
    return edges.findIndex((edge) => edge > along) - 1;
  };
  canvas.onclick = (event) => cells[cellAt(event)] && pickCell(firstCell + cellAt(event));
  canvas.onpointermove = (event) => {
    const cell = event.pointerType !== "touch" && cells[cellAt(event)];
    showTip(event, cell && describeCell(cell, moment));
  };
  canvas.onpointerleave = (event) => showTip(event, null);
}

function describeCell(cell, moment) {
  const length = element("b", {}, size(cell.size));
  const where = line(quiet(`${report.lanes[cell.lane]}, in the range at ${cell.range}`));
  if (cell.kind === "mixed") return [line(length, ` of short blocks and holes, ${percent(cell.bytes, cell.size)} live`)];
  if (cell.kind !== "live") return [line(length, ` ${WASTE[cell.kind].meaning}`), where];
  const what = cell.bytes > cell.size ? "piece of a block of" : "block, for a request of";
  const group = hasSites(moment) && moment.groups[cell.group];
  return [line(length, ` ${what} ${size(cell.bytes)}`), ...(group ? [line(siteLabel(group.label))] : []), where];
}

function showTip({ clientX, clientY }, lines) {
  const tip = byId("tip");
  tip.hidden = !lines;
  if (!lines) return;
  tip.replaceChildren(...lines);
  tip.style.left = "0";
  tip.style.left = `${Math.max(0, Math.min(clientX + 14, innerWidth - tip.offsetWidth - 20))}px`;
  tip.style.top = `${Math.min(clientY + 16, innerHeight - tip.offsetHeight - 4)}px`;
}

function fillMapKey(map, cells, moment) {
  const colours = new Set(cells.filter((cell) => cell.kind === "live").map((cell) => ownerColour(cell, moment)));
  const names = hasSites(moment) ? moment.groups.map(({ label }) => siteLabel(label)) : report.lanes;
  const entries = OWNER_COLOURS.flatMap((colour, at) => (colours.has(colour) ? keyEntry(colour, names[at]) : []));
  if (colours.has("other-owners") || cells.some((cell) => cell.kind === "mixed")) {
    entries.push(keyEntry("other-owners", "other blocks"));
  }
  const waste = wasteOf(map).filter(([, bytes]) => bytes > 0);
  byId("map-key").replaceChildren(...entries, ...waste.map(([{ colour, name }]) => keyEntry(colour, name.toLowerCase())));
}
