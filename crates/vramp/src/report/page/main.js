// Putting the page together.

const { comparison, moment, views } = report;
const when = comparison ? " at the peak" : "";
let chosen = 0;

function fillFigures() {
  const figure = (name, value, remark) =>
    element("div", { className: "figure" }, quiet(name), element("b", {}, value), quiet(remark));
  const blocks = `in ${counted(moment.count, "block")}`;
  const times = (bytes) => (moment.requested ? `${(bytes / moment.requested).toFixed(3)} \u00d7 requested` : "");
  if (!comparison) {
    const { reserved, idle } = views[0].map;
    const waste = reserved - moment.requested;
    return byId("figures").append(
      figure("Requested", size(moment.requested), blocks),
      figure(`Reserved by ${views[0].name}`, size(reserved), times(reserved)),
      figure("Waste", size(waste), `${percent(waste, reserved)} of what is reserved`),
      figure("Longest free range", size(idle.longest), `of ${size(idle.holes + idle.unused)} free`),
    );
  }
  const [theirs, ours] = [true, false].map((recorded) => comparison.allocators.find((row) => row.recorded === recorded));
  const [reserved, where] = [ours.peak_reserved_bytes, comparison.backend === "sim" ? "simulated" : "on the GPU"];
  const figures = [figure("Peak requested", size(moment.requested), blocks)];
  if (theirs) figures.push(figure("PyTorch reserved", size(theirs.peak_reserved_bytes), times(theirs.peak_reserved_bytes)));
  figures.push(figure(`vramp reserves (${ours.name}, ${where})`, size(reserved), ours.out_of_memory ? "" : times(reserved)));
  if (ours.out_of_memory) {
    figures.push(figure("It does not fit", counted(ours.out_of_memory, "request"), "refused in the replay"));
  } else if (comparison.recorded_refusals?.would_fit != null) {
    const { would_fit, last_bytes, room_bytes } = comparison.recorded_refusals;
    figures.push(figure("The last refused request", would_fit ? "Fits in vramp" : "Still does not fit", `${size(last_bytes)} in ${size(room_bytes)}, simulated`));
  } else if (theirs) {
    const saved = theirs.peak_reserved_bytes - reserved;
    const share = `${percent(Math.abs(saved), theirs.peak_reserved_bytes)} of PyTorch's peak`;
    figures.push(figure("Difference", `${size(Math.abs(saved))} ${saved < 0 ? "more" : "less"}`, share));
  } else {
    figures.push(figure("Waste", size(ours.waste_bytes), `${percent(ours.waste_bytes, reserved)} of what is reserved`));
  }
  byId("figures").append(...figures);
}

function fillRefusals() {
  const refusal = ({ bytes, circumstances, stack }) =>
    element("div", {}, element("b", {}, `A request for ${size(bytes)} was refused`), element("div", {}, circumstances), isKnown(stack.label) && stackView(stack));
  byId("refusals").hidden = report.refusals.length === 0;
  byId("refusal-list").append(...report.refusals.map(refusal));
}

function fillHistory() {
  const { step } = report.timeline;
  const points = step > 1 ? ` Each point is the highest of ${number(step)} calls.` : "";
  byId("time-hint").textContent = `Drag to zoom, double-click to go back, and click a name to show or hide its line.${points}`;
  byId("notes").append(...comparison.notes.map((note) => element("li", {}, note)));
  const button = (view, at) => element("button", { onclick: () => choose(at) }, view.name);
  byId("chooser").append(quiet("Look at"), ...views.map(button));
  byId("time").hidden = byId("chooser").hidden = false;
  byId("streams").hidden = comparison.streams < 2;
  drawMemoryChart();
  fillAllocators();
}

function choose(at) {
  const view = views[(chosen = at)];
  byId("chooser").querySelectorAll("button").forEach((button, index) => (button.ariaPressed = index === at));
  byId("map-title").replaceChildren(`Map of memory${when} `, quiet(`${view.name}, ${size(view.map.reserved)} reserved`));
  byId("map-hint").textContent =
    (moment.when ? `After call ${number(moment.when[0])}, at ${moment.when[1]}. ` : "") +
    `A row is ${size(rowBytesOf(view.map))}, and a dark line begins a range of addresses. Point at a block for its details.`;
  byId("streams-title").replaceChildren("By stream ", quiet(view.name));
  drawMap(view);
  drawMapKey(view);
  fillWaste(at);
  if (!byId("streams").hidden) drawStreamCharts(view);
}

document.title = `${report.file}: vramp report`;
byId("title").textContent = report.file;
byId("about").textContent = comparison
  ? `${report.format}, ${counted(comparison.rows, "call")} on ${counted(comparison.streams, "stream")}, replayed on ${comparison.ran_on}`
  : `${report.format} with no history, so it is drawn and not replayed`;
byId("sites-title").textContent = `Live memory${when}, by call site`;
byId("blocks-title").textContent = `The largest blocks${when}`;
byId("blocks-hint").textContent = hasSites
  ? ""
  : "The file has no call sites. PyTorch notes them while it records its history, and vramp with VRAMP_CONF=track:true.";
if (views[0].name === "PyTorch" && moment.groups.some(({ label }) => !isKnown(label))) {
  byId("sites-hint").textContent = "PyTorch has no Python stack for blocks of the backward pass, or from before its history.";
}
byId("sites").hidden = !hasSites;

fillFigures();
fillRefusals();
fillSites();
fillBlocks();
if (comparison) fillHistory();
choose(0);

// A scroll bar that appears changes the width too, and fires no `resize`.
let drawnWidth = byId("map").clientWidth;
new ResizeObserver(() =>
  requestAnimationFrame(() => {
    if (drawnWidth === byId("map").clientWidth) return;
    drawnWidth = byId("map").clientWidth;
    resizeCharts();
    drawMap(views[chosen]);
  }),
).observe(byId("map"));
