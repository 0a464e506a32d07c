// Memory over time, by allocator and by stream.

// The first is that of all memory.
const charts = [];
const REQUESTED = { label: "requested", stroke: REQUESTED_COLOUR, fill: `${REQUESTED_COLOUR}38`, width: 1 };
const AXIS = { stroke: "#5d6677", font: "12px Inter, system-ui, sans-serif", grid: { stroke: "#eceef2", width: 1 }, ticks: { show: false } };
const BYTE_STEPS = Array.from({ length: 64 }, (_, power) => 2 ** power);
const CALL_STEPS = Array.from({ length: 36 }, (_, index) => [1, 2, 5][index % 3] * 10 ** Math.floor(index / 3));

// The last call of each point.
function callsOfPoints() {
  const { step, most_requested } = report.timeline;
  return most_requested.map((_, point) => Math.min((point + 1) * step, report.comparison.rows));
}

function drawMarks(chart) {
  const { ctx, bbox } = chart;
  const marks = report.refusals.map(({ call }) => [call, "refused", "#d2493f", bbox.height - 8 * devicePixelRatio]);
  if (report.moment.when) marks.push([report.moment.when[0], "peak", "#1c2230", -4 * devicePixelRatio]);
  ctx.save();
  ctx.font = `${12 * devicePixelRatio}px Inter, system-ui, sans-serif`;
  ctx.lineWidth = devicePixelRatio;
  ctx.textBaseline = "alphabetic";
  ctx.setLineDash([3 * devicePixelRatio]);
  for (const [call, text, colour, down] of marks) {
    const x = chart.valToPos(call, "x", true);
    if (!(x >= bbox.left - 1 && x <= bbox.left + bbox.width + 1)) continue;
    ctx.strokeStyle = ctx.fillStyle = colour;
    ctx.beginPath();
    ctx.moveTo(x, bbox.top);
    ctx.lineTo(x, bbox.top + bbox.height);
    ctx.stroke();
    if (chart !== charts[0]) continue;
    ctx.textAlign = down < 0 ? "center" : x > bbox.left + bbox.width / 2 ? "right" : "left";
    ctx.fillText(` ${text} `, x, bbox.top + down);
  }
  ctx.restore();
}

// Zooming one chart zooms all.
function followZoom(source, key) {
  if (key !== "x") return;
  const { min, max } = source.scales.x;
  for (const chart of charts) {
    if (chart.scales.x.min !== min || chart.scales.x.max !== max) chart.setScale("x", { min, max });
  }
}

const highest = (values) => values.reduce((most, value) => Math.max(most, value), 0);

// Each line is a series of uPlot with its `values`. Off the chart, the legend shows their peaks.
function drawChart(parent, lines, { title, height, top, showsCalls }) {
  const { min, max } = charts[0]?.scales.x ?? {};
  const series = lines.map(({ values, ...style }) => {
    const value = (_chart, bytes, _series, point) => size(point == null ? highest(values) : bytes);
    return { width: 1.75, points: { show: false }, paths: uPlot.paths.stepped({ align: 1 }), value, ...style };
  });
  const sizes = (_chart, ticks) => ticks.map((bytes) => size(bytes, 3).replace(/\.?0+ (?=.i)/, " "));
  const options = {
    title,
    width: parent.clientWidth,
    height,
    padding: [24, 34, showsCalls ? 0 : 12, 0],
    scales: { x: { time: false, min, max }, y: { range: (_chart, _least, most) => [0, (top ?? most) * 1.04 || 1] } },
    axes: [
      { ...AXIS, size: showsCalls ? 28 : 0, space: 90, incrs: CALL_STEPS, values: (_chart, calls) => calls.map((call) => (showsCalls ? number(call) : "")) },
      { ...AXIS, size: 72, space: title ? 22 : 36, incrs: BYTE_STEPS, values: sizes },
    ],
    series: [{ label: "call", value: (_chart, call) => (call == null ? "peak" : number(call)) }, ...series],
    cursor: { y: false, points: { size: 6 } },
    hooks: { draw: [drawMarks], setScale: [followZoom] },
  };
  charts.push(new uPlot(options, [callsOfPoints(), ...lines.map((line) => line.values)], parent));
}

function drawMemoryChart() {
  const { step, most_requested, least_requested } = report.timeline;
  const lines = [{ ...REQUESTED, values: most_requested }];
  if (step > 1) lines.push({ ...REQUESTED, class: "unlisted", width: 0, values: least_requested });
  for (const { name, reserved } of report.views) {
    // It either hides the requests by following them, or dwarfs the others.
    lines.push({ label: name, stroke: ALLOCATOR_COLOURS[name], values: reserved, show: name !== "direct" });
  }
  drawChart(byId("memory-chart"), lines, { height: 280, showsCalls: true });
}

// One strip for each stream, all to one scale.
function drawStreamCharts(view) {
  charts.splice(1).forEach((chart) => chart.destroy());
  const strips = report.lanes.flatMap((title, lane) => {
    const requested = report.timeline.by_lane[lane];
    const held = requested.map(() => 0);
    view.held.forEach(({ point, by_lane }, at) => held.fill(by_lane[lane], point, view.held[at + 1]?.point));
    const most = Math.max(highest(requested), highest(held));
    return most ? { title, requested, held, most } : [];
  });
  const top = highest(strips.map((strip) => strip.most));
  strips.forEach(({ title, requested, held }, at) => {
    const lines = [{ ...REQUESTED, values: requested }, { label: "held", stroke: ALLOCATOR_COLOURS[view.name], values: held }];
    const showsCalls = at === strips.length - 1;
    drawChart(byId("stream-charts"), lines, { title, top, showsCalls, height: showsCalls ? 126 : 110 });
  });
}

function resizeCharts() {
  charts.forEach((chart) => chart.setSize({ width: chart.root.parentNode.clientWidth, height: chart.height }));
}
