// Plotly reads markup in its labels, so text from the data never goes there: only into textContent.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const PALETTE = ["#2563b9", "#e07b28", "#2e9b5f", "#d1453f", "#8659c7", "#8c6544", "#d968b0", "#17a3b8", "#a3a32a", "#1d2430", "#7fb2ec"];
const OTHER = "#b4bac6";
const LOW = [205, 222, 245], HIGH = [16, 52, 120];
const selector = document.getElementById("colouring");

function element(parent, tag, text = "") {
  const child = parent.appendChild(document.createElement(tag));
  child.textContent = text;
  return child;
}

function plot(target, traces, { x, y, bare, dtick, ...layout } = {}) {
  const axis = (text) => ({ title: { text, standoff: 6 }, gridcolor: "#edf0f5", zeroline: false, automargin: true, visible: !bare });
  Plotly.react(target, traces, {
    margin: { l: 4, r: 6, t: 6, b: 4 }, font: { family: "system-ui, sans-serif", size: 11, color: "#667085" },
    showlegend: false, hovermode: "closest", xaxis: { ...axis(x), dtick }, yaxis: axis(y), ...layout,
  }, { displayModeBar: false, responsive: true });
}

/** Each sample's colour under the chosen label, and the legend's entries. */
function colouring() {
  const chosen = data.colourings[selector?.selectedIndex ?? 0];
  if (!chosen) return { colours: data.samples.map(() => PALETTE[0]), legend: [] };
  const values = data.samples.map((sample) => sample.labels[chosen.name]);
  if (chosen.classes) {
    const colours = values.map((value) => PALETTE[chosen.classes.indexOf(String(value))] ?? OTHER);
    const legend = chosen.classes.map((name, at) => [name, PALETTE[at]]);
    return { colours, legend: colours.includes(OTHER) ? [...legend, ["others", OTHER]] : legend };
  }
  const known = values.filter((value) => value !== undefined);
  const low = Math.min(...known), high = Math.max(...known);
  const shade = (value) => `rgb(${LOW.map((start, at) => Math.round(start + (HIGH[at] - start) * (value - low) / (high - low)))})`;
  return {
    colours: values.map((value) => (value === undefined ? OTHER : shade(value))),
    legend: [low, (low + high) / 2, high].map((value) => [String(+value.toPrecision(6)), shade(value)]),
  };
}

function show(number) {
  const sample = data.samples[number], panel = document.getElementById("chosen");
  if (!panel) return;
  panel.replaceChildren();
  if (sample.picture) Object.assign(element(panel, "img"), { src: sample.picture, alt: sample.key });
  const sound = data.sounds[number];
  if (sound) {
    Object.assign(element(panel, "audio"), { src: sound.address, controls: true, ariaLabel: `${sound.field} of ${sample.key}` });
    element(panel, "p", sound.note).className = "note";
  }
  element(panel, "h3", sample.key);
  for (const caption of sample.captions) element(panel, "p", caption);
  const list = element(panel, "dl");
  for (const [name, value] of [["shard", sample.shard], ...Object.entries(sample.labels)]) {
    if (sample.captions.includes(value)) continue;
    element(list, "dt", name.split(":").pop().replace("[0].", "")).title = name;
    element(list, "dd", typeof value === "number" ? String(+value.toPrecision(12)) : value);
  }
  element(panel, "p", "Point at a sample to see it here. Click to keep it.").className = "note";
}

function drawColoured() {
  const { colours, legend } = colouring();
  document.getElementById("legend")?.replaceChildren();
  for (const [name, colour] of data.maps.length ? legend : []) {
    const entry = element(document.getElementById("legend"), "span");
    element(entry, "i").style.background = colour;
    entry.append(name.length > 60 ? `${name.slice(0, 60)}…` : name);
  }
  document.querySelectorAll(".map").forEach((target, at) => {
    const map = data.maps[at], [x, y] = map.explained.map((share) => `${Math.round(100 * share)}% of the variance`);
    const marker = { color: map.samples.map((number) => colours[number]), size: map.x.length > 100 ? 7 : 11, opacity: 0.85, line: { color: "white", width: 0.5 } };
    plot(target, [{ mode: "markers", x: map.x, y: map.y, customdata: map.samples, marker, hoverinfo: "none" }], { x, y });
  });
  document.querySelectorAll(".rewards").forEach((target, at) => {
    const curves = data.samples.map((sample, number) => ({ y: sample.rewards[data.rewards[at]], mode: "lines", hoverinfo: "y", line: { color: colours[number], width: 1.5 } }));
    const known = curves.filter((curve) => curve.y), step = Math.ceil(known.length / 60);
    const shown = known.filter((_, number) => number % step === 0).map((curve) => ({ ...curve, x0: 0, dx: 1 / Math.max(1, curve.y.length - 1) }));
    plot(target, shown, { x: "share of the video", y: "reward" });
  });
}

drawColoured();
selector?.addEventListener("change", drawColoured);

// One sound plays at a time. The event does not bubble, so it is caught on its way down.
document.addEventListener("play", (event) => {
  for (const player of document.querySelectorAll("audio")) if (player !== event.target) player.pause();
}, true);

let kept = data.maps[0]?.samples[0];
show(kept);
for (const map of document.querySelectorAll(".map")) {
  map.on("plotly_hover", (event) => show(event.points[0].customdata));
  map.on("plotly_click", (event) => show((kept = event.points[0].customdata)));
  map.on("plotly_unhover", () => show(kept));
}

document.querySelectorAll(".histogram").forEach((target, at) => {
  const { values } = data.histograms[at], low = Math.min(...values);
  const xbins = { start: low - 0.5, size: Math.ceil((Math.max(...values) - low + 1) / 40) };
  plot(target, [{ type: "histogram", x: values, xbins, marker: { color: PALETTE[0] }, hoverinfo: "x+y" }], { y: "count", bargap: 0.08, dtick: Math.max(...values) - low < 8 ? 1 : undefined });
});

for (const target of document.querySelectorAll(".spark")) {
  const y = data.samples[target.dataset.sample].rewards[target.dataset.field];
  plot(target, [{ y, mode: "lines", hoverinfo: "y", line: { color: PALETTE[2], width: 2 } }], { bare: true });
}

for (const target of document.querySelectorAll(".actions")) {
  const { original, decoded, dims } = data.cards[target.dataset.card];
  plot(target, dims.flatMap((dim, at) => [
    { y: original[at], name: `${dim}`, mode: "lines", line: { color: PALETTE[at], width: 1.5 } },
    { y: decoded[at], name: `${dim}, decoded`, mode: "markers", marker: { color: PALETTE[at], size: 4 } },
  ]));
}
