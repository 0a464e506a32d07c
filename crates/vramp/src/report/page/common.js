// The data, and what all parts of the page share.

const report = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);

// Strings become text nodes, so nothing from the file is ever parsed as markup.
function element(tag, properties, ...children) {
  const { style, ...rest } = properties;
  const node = Object.assign(document.createElement(tag), rest);
  Object.assign(node.style, style);
  node.append(...children.flat().filter((child) => child != null && child !== false));
  return node;
}

const UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];

function size(bytes, digits = 2) {
  const unit = bytes < 1 ? 0 : Math.floor(Math.log2(bytes) / 10);
  return `${(bytes / 1024 ** unit).toFixed(unit ? digits : 0)} ${UNITS[unit]}`;
}

const number = (count) => count.toLocaleString("en");
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const percent = (part, whole) => (whole ? `${((100 * part) / whole).toFixed(1)}%` : "-");

// Live memory is cool or dark and waste is warm or pale, so that they differ at a glance.
const OWNER_COLOURS = ["#2f6fd0", "#1a9a8c", "#7a5bc7", "#4f9a3c", "#55aee6", "#24407e", "#b45fb0"];
const OTHER_OWNERS = "#7d8aa3";
const ALLOCATOR_COLOURS = {
  PyTorch: "#d2493f",
  paged: "#2f6fd0",
  segments: "#1a9a8c",
  binned: "#e08a1e",
  "driver-pool": "#8a6a3b",
  direct: "#b45fb0",
};
const REQUESTED_COLOUR = "#7d8aa3";
const WASTE = {
  rounding: { colour: "#b9763a", name: "Rounding", meaning: "in live blocks, beyond their requests" },
  pending: { colour: "#d2493f", name: "Pending", meaning: "freed, but held for work on other streams" },
  hole: { colour: "#f6c667", name: "Holes", meaning: "free, beside blocks in the same range" },
  unused: { colour: "#f1e4c8", name: "Unused", meaning: "cached ranges with no block in them" },
  later: { colour: "#d9dce3", name: "Other times", meaning: "more that was reserved before or after" },
};

const swatch = (background) => element("span", { className: "swatch", style: { background } });
const keyEntry = (colour, label) => element("span", {}, swatch(colour), label);
const quiet = (text) => element("span", { className: "quiet" }, text);
const isKnown = (label) => label.tag != null || label.own != null;
const hasSites = report.moment.groups.some((group) => isKnown(group.label));

// Blocks are coloured by call site, or by stream where the file has no sites.
function ownerColour({ group, lane }) {
  const hasOwnLane = lane < report.lanes.length - 2;
  return OWNER_COLOURS[hasSites ? group : hasOwnLane ? lane : undefined] ?? OTHER_OWNERS;
}

function siteLabel(label) {
  if (!isKnown(label)) return [quiet("no call site")];
  return [
    label.tag != null && element("span", { className: "tag" }, label.tag),
    label.own != null && element("code", {}, label.own),
    label.within != null && element("span", { className: "quiet" }, " \u203a ", element("code", {}, label.within)),
  ];
}

// A site that opens to show its whole stack.
function stackView({ label, frames }, ...before) {
  if (frames.length < 2) return element("div", {}, before, siteLabel(label));
  const items = frames.map((frame) => element("li", {}, element("code", {}, frame)));
  return element("details", {}, element("summary", {}, before, siteLabel(label)), element("ol", {}, items));
}
