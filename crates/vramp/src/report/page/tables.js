// The tables.

const FIRST_ROWS = 10;

// A column is its heading, its class, and what it shows of a row.
function fillTable(id, columns, rows, limit = FIRST_ROWS) {
  columns = columns.filter(Boolean);
  const head = element("tr", {}, columns.map(([heading, className]) => element("th", { className }, heading)));
  const line = (row, at) => element("tr", {}, columns.map(([, className, show]) => element("td", { className }, show(row, at))));
  byId(id).replaceChildren(head, ...rows.slice(0, limit).map(line));
  if (rows.length > limit) {
    const more = element("button", { onclick: () => fillTable(id, columns, rows, Infinity) }, `Show ${rows.length - limit} more`);
    byId(id).append(element("tr", {}, element("td", { colSpan: columns.length }, more)));
  }
}

// Each part is a colour, its bytes and its name.
function bar(whole, ...parts) {
  const part = ([background, bytes, name]) =>
    element("span", { title: `${name}: ${size(bytes)}`, style: { background, width: `${(100 * bytes) / (whole || 1)}%` } });
  const isCut = parts.reduce((sum, [, bytes]) => sum + bytes, 0) > whole;
  return element("div", { className: isCut ? "bar cut" : "bar" }, parts.map(part));
}

function wasteOf({ rounding, idle }) {
  return [[WASTE.rounding, rounding], [WASTE.pending, idle.pending], [WASTE.hole, idle.holes], [WASTE.unused, idle.unused]];
}

// With the peak of reserved memory, which need not fall on that of the requests.
function wholeWasteOf(at) {
  const { map } = report.views[at];
  const peak = report.comparison?.allocators[at].peak_reserved_bytes ?? map.reserved;
  return [...wasteOf(map), ...(peak > map.reserved ? [[WASTE.later, peak - map.reserved]] : [])];
}

function fillAllocators() {
  const { allocators, peak_requested_bytes: requested } = report.comparison;
  // On a busy GPU, `direct` piles up until the memory is full.
  const widest = Math.max(...allocators.filter((row) => row.name !== "direct").map((row) => row.peak_reserved_bytes));
  const parts = (at) => wholeWasteOf(at).map(([{ colour, name }, bytes]) => [colour, bytes, name]);
  const known = (show) => (row) => (row.waste_bytes == null || !requested ? "-" : show(row));
  fillTable("allocators", [
    ["Allocator", "brief", (row) => [swatch(ALLOCATOR_COLOURS[row.name]), row.name, quiet(row.recorded ? " as recorded" : "")]],
    ["Peak reserved", "number", (row) => size(row.peak_reserved_bytes)],
    ["\u00d7 requested", "number", known((row) => (row.peak_reserved_bytes / requested).toFixed(3))],
    ["Waste", "number", known((row) => size(row.waste_bytes))],
    ["Requested, and waste by kind", "", (_, at) => bar(widest, [REQUESTED_COLOUR, report.views[at].map.requested, "Requested"], ...parts(at))],
    ["Driver calls", "number", (row) => number(row.driver_calls)],
    ["Refused", "number", (row) => (row.recorded ? "-" : number(row.out_of_memory))],
  ], allocators);
  const kinds = Object.values(WASTE).filter((kind) => report.views.some((_, at) => wholeWasteOf(at).some(([it, bytes]) => it === kind && bytes)));
  byId("allocator-key").append(...[{ colour: REQUESTED_COLOUR, name: "Requested" }, ...kinds].map(({ colour, name }) => keyEntry(colour, name.toLowerCase())));
}

function fillWaste(at) {
  const { map } = report.views[at];
  const waste = wholeWasteOf(at);
  const total = waste.reduce((sum, [, bytes]) => sum + bytes, 0);
  byId("waste-title").replaceChildren("Where the waste is ", quiet(`${report.views[at].name}, ${size(total)} in all`));
  fillTable("waste", [
    ["Kind", "", ([{ colour, name, meaning }]) => [swatch(colour), name, " ", quiet(meaning)]],
    ["Size", "number", ([, bytes]) => size(bytes)],
    ["Share", "number", ([, bytes]) => percent(bytes, total)],
  ], waste);

  const idleBytes = ({ pending, holes, unused }) => pending + holes + unused;
  const pools = map.pools.length > 1 ? map.pools.map((pool) => [`in ${pool.name ?? "the general pool"}`, pool.idle]) : [];
  const lanes = map.by_lane.map((idle, lane) => [`held by ${report.lanes[lane]}`, idle]);
  const holders = [...lanes, ...pools].filter(([, idle]) => idleBytes(idle) > 0);
  byId("holders").hidden = holders.length === 0;
  fillTable("holders", [
    ["Memory in no block", "", ([name]) => name],
    ["Size", "number", ([, idle]) => size(idleBytes(idle))],
    ["Longest free range", "number", ([, idle]) => size(idle.longest)],
  ], holders);
}

function fillSites() {
  const { groups, requested } = report.moment;
  fillTable("site-table", [
    ["Size", "number", (group) => size(group.bytes)],
    ["Share", "number", (group) => percent(group.bytes, requested)],
    ["", "brief", (group, at) => bar(groups[0].bytes, [ownerColour({ group: at }), group.bytes, "Requested"])],
    ["Blocks", "number", (group) => number(group.count)],
    ["Call site", "", (group) => siteLabel(group.label)],
  ], groups);
}

function fillBlocks() {
  const { largest, requested } = report.moment;
  const any = (key) => largest.some((block) => block[key] != null);
  fillTable("blocks", [
    ["Size", "number", (block) => size(block.bytes)],
    ["Share", "number", (block) => percent(block.bytes, requested)],
    ["Stream", "brief", (block) => report.lanes[block.lane].replace("stream ", "")],
    any("pool") && ["Pool", "", (block) => block.pool ?? quiet("general")],
    any("since") && ["Allocated at", "brief", (block) => block.since],
    !hasSites && ["", "", (block) => bar(largest[0].bytes, [ownerColour(block), block.bytes, "Requested"])],
    hasSites && ["Call site", "", (block) => stackView(block.stack, swatch(ownerColour(block)))],
  ], largest);
}
