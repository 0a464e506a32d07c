// The headline figures of the whole file.

const figure = (name, value, remark) => element("div", { className: "figure" }, quiet(name), element("b", {}, value), quiet(remark));
const timesRequested = (bytes, { requested }) => (requested ? `${(bytes / requested).toFixed(3)} \u00d7 requested` : "");

function snapshotFigures() {
  const [moment, { reserved, spilled, idle }] = [moments[0], views[0].maps[0]];
  const waste = reserved - moment.requested;
  return [
    figure("Requested", size(moment.requested), `in ${counted(moment.count, "block")}`),
    figure(`Reserved by ${views[0].name}`, size(reserved - spilled), timesRequested(reserved - spilled, moment)),
    spilled > 0 && figure("Spilled", size(spilled), "in host memory, besides what is reserved"),
    figure("Waste", size(waste), `${percent(waste, reserved)} of what is ${spilled ? "held" : "reserved"}`),
    figure("Longest free range", size(idle.longest), `of ${size(idle.holes + idle.unused)} free`),
    moment.asleep.length > 0 && figure("Asleep", size(moment.asleep.reduce((sum, [, bytes]) => sum + bytes, 0)), "besides what is requested"),
  ].filter(Boolean);
}

function historyFigures() {
  const [theirs, ours] = [true, false].map((recorded) => comparison.allocators.find((row) => row.recorded === recorded));
  const reserved = ours.peak_reserved_bytes;
  return [
    figure("Peak requested", size(peak.requested), `in ${counted(peak.count, "block")}`),
    theirs && figure("PyTorch reserved", size(theirs.peak_reserved_bytes), timesRequested(theirs.peak_reserved_bytes, peak)),
    figure(`vramp reserves (${ours.name}, ${HOW_REPLAYED})`, size(reserved), ours.out_of_memory ? "" : timesRequested(reserved, peak)),
    outcomeFigure(theirs, ours),
  ].filter(Boolean);
}

function outcomeFigure(theirs, ours) {
  const { limit_bytes: limit, recorded_refusals: last } = comparison;
  if (ours.out_of_memory) {
    const within = limit == null ? "" : `, under the limit of ${size(limit)}`;
    return figure("It does not fit", counted(ours.out_of_memory, "request"), `refused in the replay${within}`);
  }
  if (ours.peak_spilled_bytes) return figure("vramp spills", size(ours.peak_spilled_bytes), "to host memory, at most");
  if (last?.would_fit != null) {
    const verdict = last.would_fit ? "Fits in vramp" : "Still does not fit";
    const how = last.missing_bytes ? `${size(last.missing_bytes)} short` : "simulated";
    return figure("The last refused request", verdict, `${size(last.last_bytes)} in ${size(last.room_bytes)}, ${how}`);
  }
  if (theirs) {
    const saved = theirs.peak_reserved_bytes - ours.peak_reserved_bytes;
    const share = `${percent(Math.abs(saved), theirs.peak_reserved_bytes)} of PyTorch's peak`;
    return figure("Difference", saved ? `${size(Math.abs(saved))} ${saved < 0 ? "more" : "less"}` : "None", share);
  }
  const share = `${percent(ours.waste_bytes, ours.peak_reserved_bytes)} of what it reserves`;
  return figure(`vramp's waste (${HOW_REPLAYED})`, size(ours.waste_bytes), report.format === "RMM log" ? `${share}; RMM's own is unknown` : share);
}
