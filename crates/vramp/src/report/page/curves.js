// The chart of requested memory, and of what each allocator reserves.

// Allocators often reserve the same for long stretches. Each has a stroke that lets those below it
// show through, and `border` is the nearest that CSS has, for its button.
const STROKES = {
  PyTorch: { width: 6, opacity: 0.45, border: "solid" },
  paged: { width: 1.75, border: "solid" },
  segments: { width: 3, dash: "9px,9px", border: "dashed" },
  binned: { width: 3, dash: "3px,4px", border: "dotted" },
  "driver-pool": { width: 2, dash: "14px,9px", border: "dashed" },
  direct: { width: 2, dash: "2px,5px", border: "dotted" },
};

// `direct` either hides the requests by following them, or dwarfs the others.
const hiddenCurves = new Set(["direct"]);

// A limit far above the curves would only flatten them.
const drawsLimit = comparison?.limit_bytes != null && comparison.limit_bytes <= 2 * highest(views.map((view) => highest(view.reserved)));

const hasSleep = () => highest(report.timeline.asleep) > 0;

function drawMemoryChart() {
  const { step, most_requested, least_requested, asleep } = report.timeline;
  const { curve, axis } = byteScale(highest(most_requested));
  const curves = [curve("requested", "requested", most_requested, { fill: "tozeroy", width: 1 })];
  if (step > 1) curves.push(curve("least", "requested", least_requested, { fill: "tozeroy", mode: "none", hoverinfo: "skip" }));
  if (hasSleep()) curves.push(curve("asleep", "asleep", asleep, { width: 2, dash: "dashdot" }));
  for (const { name, reserved } of views) {
    const { border, ...stroke } = STROKES[name];
    curves.push(curve(name, name, reserved, { ...stroke, visible: !hiddenCurves.has(name) }));
  }
  // Only two moments are named, each on a line of its own, and towards the middle of the chart.
  const label = (moment, at) => ({
    text: momentName(moment),
    font: { color: markColour(moment) },
    showarrow: false,
    x: moment.call,
    xanchor: moment.call > comparison.rows / 2 ? "right" : "left",
    yref: "paper",
    y: 1,
    yanchor: "bottom",
    yshift: at * 18,
  });
  if (drawsLimit) curves.push(curve("limit", "text", pointCalls.map(() => comparison.limit_bytes), { width: 1, dash: "longdash" }));
  const marker = { symbol: "triangle-up", size: 9, color: colourValue("alarm") };
  const calls = refusals.map(({ call }) => call);
  if (calls.length) curves.push({ x: calls, y: calls.map(() => 0), mode: "markers", marker, cliponaxis: false, hoverinfo: "skip" });
  const margin = { ...CHART_MARGIN, t: 42 };
  drawChart(charts[0], curves, { height: 320, margin, yaxis: axis, annotations: markedMoments().map(label) });
}

function fillMemoryScrubber() {
  const series = [["requested", report.timeline.most_requested], ...views.map(({ name, reserved }) => [name, reserved])];
  if (hasSleep()) series.push(["asleep", report.timeline.asleep]);
  fillChartScrubber("memory-scrubber", charts[0], (point) => series.map(([name, values]) => `${name} ${size(values[point])}`));
}

function fillCurveButtons() {
  const button = ({ name, reserved }) => {
    const { width, border, opacity } = STROKES[name];
    const stroke = element("span", { className: "stroke", style: { borderTop: `${Math.ceil(width)}px ${border} ${cssColour(name)}`, opacity } });
    const twin = views.find((view) => view.reserved.every((bytes, point) => bytes === reserved[point]));
    const onclick = ({ currentTarget }) => {
      if (!hiddenCurves.delete(name)) hiddenCurves.add(name);
      currentTarget.ariaPressed = !hiddenCurves.has(name);
      drawMemoryChart();
    };
    return element("button", { ariaPressed: !hiddenCurves.has(name), onclick }, stroke, name, twin.name !== name && quiet(` same as ${twin.name}`));
  };
  const { step } = report.timeline;
  byId("curves").append(keyEntry("requested", "requested"), ...(hasSleep() ? [keyEntry("asleep", "asleep")] : []), ...views.map(button));
  byId("time-hint").textContent = sentences(
    "Drag or use the buttons to zoom, and press a name to show or hide its curve.",
    drawsLimit && `The thin dashed line is the limit of ${size(comparison.limit_bytes)}.`,
    hasSleep() && "Blocks that are asleep have their own line, and do not count as requested.",
    refusals.length > 0 && "A triangle is a refusal.",
    step > 1 && `Each point is the highest of ${number(step)} calls.`,
  );
}
