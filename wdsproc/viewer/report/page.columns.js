// The class counts and the histograms that columns.py worked out.

// A click unfolds the other classes. Fewer are in view if their names are long, as captions are.
const CLASSES_IN_VIEW = 10, LONG_CLASSES_IN_VIEW = 4, LONG_NAME = 50;

function addClassCounts(figure, chart) {
  const largest = Math.max(chart.classes[0].samples.length, chart.rare.length);
  const hasLongNames = chart.classes.slice(0, CLASSES_IN_VIEW).some(({ name }) => name.length > LONG_NAME);
  const nInView = hasLongNames ? LONG_CLASSES_IN_VIEW : CLASSES_IN_VIEW;

  function addRow(parent, name, samples, description) {
    const row = addButton(parent, "", () => showInGallery(samples, description), "class-row");
    add(row, "span", "", name || "(empty)");
    add(add(row, "span", "meter"), "span").style.width = `${(100 * samples.length) / largest}%`;
    add(row, "span", "", withCommas(samples.length));
  }

  const addClass = (parent, { name, samples }) => addRow(parent, name, samples, `${chart.name} = ${name}`);
  for (const item of chart.classes.slice(0, nInView)) addClass(figure, item);
  if (chart.n_classes > nInView) {
    const details = addFolded(figure, counted(chart.n_classes - nInView, "more value"));
    for (const item of chart.classes.slice(nInView)) addClass(details, item);
    const rare = counted(chart.n_classes - chart.classes.length, "rarer value");
    if (chart.rare.length > 0) addRow(details, `${rare}, together`, chart.rare, `the ${rare} of ${chart.name}`);
  }
  if (chart.n_lacking > 0) add(figure, "p", "note", `It is missing in ${counted(chart.n_lacking, "sample")}.`);
}

function drawHistogram(target, { edges, counts, unit, is_whole: isWhole }) {
  const centres = counts.map((_, bin) => (edges[bin] + edges[bin + 1]) / 2), width = edges[1] - edges[0];
  const trace = { type: "bar", x: centres, y: counts, width: 0.92 * width, marker: { color: PALETTE[0] }, hoverinfo: "x+y" };
  // Left to itself, Plotly would put ticks between whole numbers.
  const xaxis = isWhole && width === 1 && counts.length < 8 ? { dtick: 1 } : {};
  const yaxis = Math.max(...counts) < 8 ? { dtick: 1 } : {};
  plot(target, [trace], { x: "", y: unit, xaxis, yaxis });
}

document.querySelectorAll(".classes").forEach((figure, place) => addClassCounts(figure, data.classes[place]));
drawInEachMode(() => {
  document.querySelectorAll(".histogram").forEach((target, place) => drawHistogram(target, data.histograms[place]));
});
