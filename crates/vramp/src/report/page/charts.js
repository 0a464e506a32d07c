// Memory over time, by allocator and by stream.

const CHART_OPTIONS = { displayModeBar: false, responsive: true, showTips: false, doubleClick: "autosize" };
const FONT = { family: "Inter, system-ui, sans-serif", size: 12, color: "#5d6677" };
const GRID = { gridcolor: "#eceef2", zerolinecolor: "#d9dce3" };
const STRIP_HEIGHT = 110;
const charts = ["memory-chart", "stream-charts"].map(byId);

const highest = (values) => values.reduce((most, value) => Math.max(most, value), 0);
const isDrawn = (chart) => chart.layout != null;

// The last call of each point.
function callsOfPoints() {
  const { step, most_requested } = report.timeline;
  return most_requested.map((_, point) => Math.min((point + 1) * step, report.comparison.rows));
}

// An axis for up to `top` bytes, and a maker of its lines.
function byteScale(top) {
  const power = Math.floor(Math.log2(Math.max(top / 4, 1)) / 10);
  const [unit, x] = [` ${UNITS[power]}`, callsOfPoints()];
  const line = (name, color, values, style) => ({
    name,
    x,
    y: values.map((bytes) => bytes / 1024 ** power),
    mode: "lines",
    line: { color, shape: "hv", width: style?.fill ? 1 : 1.75 },
    fillcolor: `${color}38`,
    ...style,
  });
  const axis = { ...GRID, rangemode: "tozero", fixedrange: true, ticksuffix: unit, tickformat: ",~r", hoverformat: ",.2f" };
  return { line, axis, top: top / 1024 ** power };
}

function marks() {
  const refusals = report.refusals.map(({ call }) => ({ call, text: "refused", color: "#d2493f" }));
  return report.moment.when ? [...refusals, { call: report.moment.when[0], text: "peak", color: "#1c2230" }] : refusals;
}

function drawChart(chart, lines, layout) {
  const rule = ({ call, color }) => ({ type: "line", x0: call, x1: call, yref: "paper", y0: 0, y1: 1, line: { color, width: 1, dash: "dot" } });
  const zoom = charts[0].layout?.xaxis.autorange === false ? { range: [...charts[0].layout.xaxis.range] } : {};
  const xaxis = { ...GRID, ...zoom, anchor: "free", position: 0, hoverformat: ",d", tickformat: ",~r" };
  const common = { font: FONT, margin: { l: 76, r: 16, t: 24, b: 28 }, hovermode: "x unified", shapes: marks().map(rule), xaxis };
  const isNew = !isDrawn(chart);
  chart.style.height = `${layout.height}px`;
  Plotly.react(chart, lines, { ...common, ...layout }, CHART_OPTIONS);
  if (isNew) chart.on("plotly_relayout", () => followZoom(chart));
}

// Zooming one chart zooms the other.
function followZoom(source) {
  const { range, autorange } = source.layout.xaxis;
  for (const chart of charts.filter(isDrawn)) {
    const own = chart.layout.xaxis;
    if (autorange ? !own.autorange : String(own.range) !== String(range)) {
      Plotly.relayout(chart, autorange ? { "xaxis.autorange": true } : { "xaxis.range": [...range] });
    }
  }
}

function drawMemoryChart() {
  const { step, most_requested, least_requested } = report.timeline;
  const { line, axis } = byteScale(highest(most_requested));
  const requested = { fill: "tozeroy", legendgroup: "requested" };
  const lines = [line("requested", REQUESTED_COLOUR, most_requested, requested)];
  if (step > 1) {
    lines.push(line("least", REQUESTED_COLOUR, least_requested, { ...requested, mode: "none", showlegend: false, hoverinfo: "skip" }));
  }
  for (const { name, reserved } of report.views) {
    // It either hides the requests by following them, or dwarfs the others.
    lines.push(line(name, ALLOCATOR_COLOURS[name], reserved, { visible: name === "direct" ? "legendonly" : true }));
  }
  const label = ({ call, text, color }) => ({ x: call, text, font: { color }, yref: "paper", y: text === "peak" ? 1 : 0, yanchor: "bottom", showarrow: false });
  const legend = { orientation: "h", x: 0.5, xanchor: "center", y: -0.1, traceorder: "normal" };
  drawChart(charts[0], lines, { height: 320, yaxis: axis, legend, annotations: marks().map(label) });
}

// One strip for each stream, all to one scale.
function drawStreamCharts(view) {
  const strips = report.lanes.flatMap((title, lane) => {
    const requested = report.timeline.by_lane[lane];
    const held = requested.map(() => 0);
    view.held.forEach(({ point, by_lane }, at) => held.fill(by_lane[lane], point, view.held[at + 1]?.point));
    const most = Math.max(highest(requested), highest(held));
    return most ? { title, requested, held, most } : [];
  });
  const { line, axis, top } = byteScale(highest(strips.map((strip) => strip.most)));
  const layout = { height: strips.length * STRIP_HEIGHT + 52, showlegend: false, annotations: [] };
  const lines = strips.flatMap(({ title, requested, held }, at) => {
    const [suffix, bottom, share] = [at ? at + 1 : "", 1 - (at + 1) / strips.length, 0.78 / strips.length];
    layout[`yaxis${suffix}`] = { ...axis, domain: [bottom, bottom + share], range: [0, top * 1.04], nticks: 4 };
    // Plotly reads a little markup in its labels.
    const text = title.replaceAll("&", "&amp;").replaceAll("<", "&lt;");
    layout.annotations.push({ text, xref: "paper", x: 0, yref: "paper", y: bottom + share, yanchor: "bottom", showarrow: false });
    const yaxis = `y${suffix}`;
    return [line("requested", REQUESTED_COLOUR, requested, { yaxis, fill: "tozeroy" }), line("held", ALLOCATOR_COLOURS[view.name], held, { yaxis })];
  });
  drawChart(charts[1], lines, layout);
}

function resizeCharts() {
  charts.filter((chart) => isDrawn(chart) && chart.offsetParent).forEach((chart) => Plotly.Plots.resize(chart));
}
