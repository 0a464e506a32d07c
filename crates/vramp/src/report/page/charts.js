// Memory over time, by allocator and by stream.

const charts = new Map();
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
    ctx.textAlign = down < 0 ? "center" : x > bbox.left + bbox.width / 2 ? "right" : "left";
    ctx.fillText(` ${text} `, x, bbox.top + down);
  }
  ctx.restore();
}

// Zooming one chart zooms the other.
function followZoom(source, key) {
  if (key !== "x") return;
  const { min, max } = source.scales.x;
  for (const chart of charts.values()) {
    if (chart.scales.x.min !== min || chart.scales.x.max !== max) chart.setScale("x", { min, max });
  }
}

// Each line is a series of uPlot with its `values`. Off the chart, the legend shows their peaks.
function drawChart(id, height, lines) {
  charts.get(id)?.destroy();
  charts.delete(id);
  const { min, max } = charts.get("memory-chart")?.scales.x ?? {};
  const series = lines.map(({ values, ...style }) => {
    const peak = values.reduce((most, value) => Math.max(most, value), 0);
    const value = (_chart, bytes, _series, point) => size(point == null ? peak : bytes);
    return { width: 1.75, points: { show: false }, paths: uPlot.paths.stepped({ align: 1 }), value, ...style };
  });
  const options = {
    width: byId(id).clientWidth,
    height,
    padding: [20, 20, 0, 0],
    scales: { x: { time: false, min, max }, y: { range: (_chart, _least, most) => [0, most * 1.04 || 1] } },
    axes: [
      { ...AXIS, size: 28, space: 90, incrs: CALL_STEPS, values: (_chart, calls) => calls.map(number) },
      { ...AXIS, size: 72, incrs: BYTE_STEPS, values: (_chart, ticks) => ticks.map((bytes) => size(bytes, 3).replace(/\.?0+ (?=.i)/, " ")) },
    ],
    series: [{ label: "call", value: (_chart, call) => (call == null ? "peak" : number(call)) }, ...series],
    cursor: { y: false, points: { size: 6 } },
    hooks: { draw: [drawMarks], setScale: [followZoom] },
  };
  charts.set(id, new uPlot(options, [callsOfPoints(), ...lines.map((line) => line.values)], byId(id)));
}

function drawMemoryChart() {
  const { step, most_requested, least_requested } = report.timeline;
  const area = { stroke: REQUESTED_COLOUR, fill: `${REQUESTED_COLOUR}38`, width: 1 };
  const lines = [{ ...area, label: "requested", values: most_requested }];
  if (step > 1) lines.push({ ...area, label: "its lows", width: 0, values: least_requested });
  for (const { name, reserved } of report.views) {
    // With no cache it follows the requests, and would hide them.
    lines.push({ label: name, stroke: ALLOCATOR_COLOURS[name], values: reserved, show: name !== "direct" });
  }
  drawChart("memory-chart", 280, lines);
}

function drawStreamChart(view) {
  const lines = report.lanes.flatMap((name, lane) => {
    const requested = report.timeline.by_lane[lane];
    const held = requested.map(() => 0);
    view.held.forEach(({ point, by_lane }, at) => held.fill(by_lane[lane], point, view.held[at + 1]?.point));
    const stroke = lane < report.lanes.length - 2 ? LINE_COLOURS[lane] : lane % 2 ? "#1c2230" : OTHER_OWNERS;
    return [
      { label: name, stroke, width: 1.25, values: requested },
      { label: `held by ${name}`, stroke, dash: [5, 4], values: held },
    ];
  });
  drawChart("stream-chart", 260, lines.filter((line) => line.values.some(Boolean)));
}

function resizeCharts() {
  charts.forEach((chart, id) => chart.setSize({ width: byId(id).clientWidth, height: chart.height }));
}
