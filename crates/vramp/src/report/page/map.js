// The map: each pool's memory in address order, wrapped into rows.

const ROWS = 12;
const MOST_ROWS = 24;
const ROW_HEIGHT = 20;
const ROW_GAP = 3;

// Allocators share the first one's scale, so that they compare by area, unless that takes many rows.
function rowBytesOf({ reserved }) {
  return Math.max(1, report.views[0].map.reserved / ROWS, reserved / MOST_ROWS);
}

function drawMap({ map }) {
  byId("map").replaceChildren();
  for (const pool of map.pools) {
    const facts = `${size(pool.reserved)} in ${counted(pool.regions, "range")}`;
    const canvas = element("canvas", { role: "img", ariaLabel: `Map of ${facts}` });
    byId("map").append(element("h3", {}, pool.name ?? "General pool", " ", quiet(facts)), canvas);
    drawPool(canvas, pool, rowBytesOf(map));
  }
}

function drawPool(canvas, { cells, reserved }, bytesPerRow) {
  const width = canvas.clientWidth;
  const height = Math.ceil(reserved / bytesPerRow - 1e-9) * (ROW_HEIGHT + ROW_GAP);
  Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
  canvas.style.height = `${height}px`;
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);

  // `from` and `to` are pixels along the rows laid end to end.
  const paint = (from, to, colour, top = 0, tall = ROW_HEIGHT) => {
    context.fillStyle = colour;
    for (let row = Math.floor(from / width); row * width < to; row++) {
      context.fillRect(from - row * width, row * (ROW_HEIGHT + ROW_GAP) + top, to - from, tall);
    }
  };
  const edges = [0];
  cells.forEach((cell, at) => edges.push(edges[at] + (cell.size / bytesPerRow) * width));
  cells.forEach((cell, at) => {
    const [from, to] = [edges[at], edges[at + 1]];
    const colour = { live: ownerColour(cell), mixed: WASTE.hole.colour }[cell.kind];
    // Each cell reaches under the next, or the background would show through shared pixels.
    const end = Math.min(to + 1, edges.at(-1));
    paint(from, end, colour ?? WASTE[cell.kind].colour);
    if (cell.kind === "mixed") {
      const tall = (cell.bytes / cell.size) * ROW_HEIGHT;
      paint(from, end, OTHER_OWNERS, ROW_HEIGHT - tall, tall);
    }
    if (cell.kind === "live" && cell.size > cell.bytes) {
      paint(from + ((to - from) * cell.bytes) / cell.size, to, WASTE.rounding.colour);
    }
    if (to - from >= 4) {
      paint(Math.round(from), Math.round(from) + 1, cell.begins ? "#1c2230" : "#ffffffb0");
    }
  });

  canvas.onpointermove = (event) => {
    const along = Math.floor(event.offsetY / (ROW_HEIGHT + ROW_GAP)) * width + event.offsetX;
    const at = edges.findIndex((edge) => edge > along) - 1;
    showTip(event, cells[at] && describeCell(cells[at], cells.findLast((cell, index) => index <= at && cell.begins)));
  };
  canvas.onpointerleave = (event) => showTip(event, null);
}

function describeCell(cell, firstOfRange) {
  const line = (...children) => element("div", {}, ...children);
  const where = line(quiet(`${report.lanes[cell.lane]}, in the range at ${firstOfRange.begins}`));
  if (cell.kind === "mixed") {
    return [line(element("b", {}, size(cell.size)), ` of short blocks and holes, ${percent(cell.bytes, cell.size)} live`)];
  }
  if (cell.kind !== "live") {
    return [line(element("b", {}, size(cell.size)), ` ${WASTE[cell.kind].meaning}`), where];
  }
  const what = cell.bytes > cell.size ? "piece of a block of" : "block, for a request of";
  const group = report.moment.groups[cell.group];
  return [line(element("b", {}, size(cell.size)), ` ${what} ${size(cell.bytes)}`), line(hasSites && group && siteLabel(group.label)), where];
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

function drawMapKey({ map }) {
  const cells = map.pools.flatMap((pool) => pool.cells);
  const live = cells.filter((cell) => cell.kind === "live");
  const colours = new Set(live.map(ownerColour));
  const names = hasSites ? report.moment.groups.map(({ label }) => siteLabel(label)) : report.lanes;
  const entries = OWNER_COLOURS.flatMap((colour, at) => (colours.has(colour) ? keyEntry(colour, names[at]) : []));
  if (colours.has(OTHER_OWNERS) || cells.some((cell) => cell.kind === "mixed")) {
    entries.push(keyEntry(OTHER_OWNERS, "other blocks"));
  }
  const waste = wasteOf(map).filter(([, bytes]) => bytes > 0);
  byId("map-key").replaceChildren(...entries, ...waste.map(([{ colour, name }]) => keyEntry(colour, name.toLowerCase())));
}
