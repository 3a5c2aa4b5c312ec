// The page's scripts are joined in the order that page.py lists them, and this one comes first.
// Plotly reads markup in its labels, so text from the data never goes there. It goes only into textContent.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);

// These colours can be told apart on both a light and a dark background.
const PALETTE = ["#3b7dd8", "#e07b28", "#2e9b5f", "#d1453f", "#9168d6", "#a5764d", "#d968b0", "#17a3b8", "#a3a32a", "#8fbdf2"];
const darkMode = matchMedia("(prefers-color-scheme: dark)");

/** Appends a new element to `parent`, and returns it. */
function add(parent, tag, className = "", text = "") {
  const child = parent.appendChild(document.createElement(tag));
  if (className) child.className = className;
  child.textContent = text;
  return child;
}

function addButton(parent, text, onClick, className = "") {
  const button = add(parent, "button", className, text);
  button.addEventListener("click", onClick);
  return button;
}

function withCommas(number) {
  return number.toLocaleString("en-US");
}

function counted(number, noun) {
  return `${withCommas(number)} ${noun}${number === 1 ? "" : "s"}`;
}

/** One of page.css's colours, as it is in the current mode. */
function themeColour(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
}

/** Draws a chart, or draws it again. It cannot be zoomed unless its axes say so, so a finger on it scrolls the page. */
function plot(target, traces, { x, y, xaxis = {}, yaxis = {}, ...layout }) {
  const axis = (title) => ({
    title: { text: title, standoff: 6 }, gridcolor: themeColour("line"), zeroline: false, automargin: true, fixedrange: true,
  });
  const fullLayout = {
    margin: { l: 4, r: 18, t: 6, b: 4 },
    font: { family: "system-ui, sans-serif", size: 11, color: themeColour("faint") },
    paper_bgcolor: themeColour("card"),
    plot_bgcolor: themeColour("card"),
    showlegend: false,
    hovermode: "closest",
    dragmode: false,
    xaxis: { ...axis(x), ...xaxis },
    yaxis: { ...axis(y), ...yaxis },
    ...layout,
  };
  Plotly.react(target, traces, fullLayout, { displayModeBar: false, responsive: true, showTips: false, doubleClick: false });
}

/** Removes an element's children. Plotly listens to the window for each chart, so the charts are released first. */
function clear(element) {
  for (const chart of element.querySelectorAll(".js-plotly-plot")) Plotly.purge(chart);
  element.replaceChildren();
}

/** Draws now, and again whenever the system switches between light and dark. */
function drawInEachMode(draw) {
  draw();
  darkMode.addEventListener("change", draw);
}

function addSwatch(parent, colour) {
  const swatch = add(parent, "i", "swatch");
  swatch.style.background = colour;
  return swatch;
}

/** The time steps of a curve from curves.py. */
function timesOf(curve) {
  return curve.x ?? curve.y.map((_, time) => time);
}

// Only one sound plays at a time. The event does not bubble, so it is caught on its way down.
document.addEventListener("play", (event) => {
  for (const player of document.querySelectorAll("audio")) if (player !== event.target) player.pause();
}, true);
