// The maps of embeddings and the charts of rewards. They share their colours, and a panel for the chosen sample.

const MIXED = "#8a93a3"; // For rare classes, missing values, and a point whose samples differ in colour.
const SHADES = ["#46327e", "#365c8d", "#277f8e", "#1fa187", "#4ac16d", "#a0da39", "#f2d91f"]; // From low to high.
const CELLS = 300; // Samples that share a cell of a grid with so many cells a side are drawn as one point.
const narrowScreen = matchMedia("(max-width: 800px)");

function colourByClass(chart) {
  const colours = data.cards.map(() => MIXED);
  const legend = chart.classes.slice(0, PALETTE.length).map(({ name, samples }, place) => {
    for (const number of samples) colours[number] = PALETTE[place];
    return [`${name} (${withCommas(samples.length)})`, PALETTE[place]];
  });
  const nOthers = colours.filter((colour) => colour === MIXED).length;
  if (nOthers > 0) legend.push([`rarer or missing (${withCommas(nOthers)})`, MIXED]);
  return { colours, legend };
}

function colourByNumber({ values }) {
  const known = values.filter((value) => value !== null), low = Math.min(...known), high = Math.max(...known);
  const step = (high - low) / (SHADES.length - 1) || 1;
  const colours = values.map((value) => (value === null ? MIXED : SHADES[Math.round((value - low) / step)]));
  const legend = SHADES.map((shade, place) => [String(Number((low + place * step).toPrecision(4))), shade]);
  if (known.length < values.length) legend.push([`no number (${withCommas(values.length - known.length)})`, MIXED]);
  return { colours, legend: legend.filter(([, colour]) => colours.includes(colour)) };
}

/** Both axes span the same distance, so that a component which is only noise does not look like structure. */
function wholeView(map) {
  const limits = [map.x, map.y].map((values) => [Math.min(...values), Math.max(...values)]);
  const reach = 0.56 * Math.max(...limits.map(([low, high]) => high - low)) || 1;
  const [x, y] = limits.map(([low, high]) => [(low + high) / 2 - reach, (low + high) / 2 + reach]);
  return { x, y };
}

/** The points to draw at this zoom. Each has the numbers of the samples that would hide each other there. */
function pointsOf(map, view) {
  const cellOf = (value, [low, high]) => Math.round((CELLS * value) / (high - low));
  const points = new Map();
  map.samples.forEach((number, place) => {
    const x = map.x[place], y = map.y[place], cell = `${cellOf(x, view.x)} ${cellOf(y, view.y)}`;
    if (!points.has(cell)) points.set(cell, { x, y, samples: [] });
    points.get(cell).samples.push(number);
  });
  return [...points.values()];
}

function setUpExplorer(section) {
  const panel = section.querySelector("#chosen"), menu = section.querySelector("#colouring");
  const colourings = [
    ...data.classes.map((chart) => ({ name: chart.name, apply: () => colourByClass(chart) })),
    ...data.histograms.filter((chart) => chart.values).map((chart) => ({ name: chart.name, apply: () => colourByNumber(chart) })),
    { name: "nothing", apply: () => ({ colours: data.cards.map(() => PALETTE[0]), legend: [] }) },
  ];
  let colours = [];
  let chosen = null; // The clicked point's samples, and the place among them of the one that the panel shows.
  let inPanel;
  const redraws = [];
  const chosenNumber = () => chosen?.samples[chosen.place];

  function showInPanel(shown) {
    if (shown === inPanel) return; // Drawing it again would stop its sound.
    inPanel = shown;
    clear(panel);
    if (!shown) {
      add(panel, "p", "note hint", "Point at a sample to see it here, and click to keep it.");
      return;
    }
    const { samples, place } = shown, bar = add(panel, "div", "bar");
    if (samples.length > 1) {
      const turn = (step) => choose({ samples, place: (place + step + samples.length) % samples.length });
      addButton(bar, "‹", () => turn(-1)).ariaLabel = "Previous sample on this point";
      add(bar, "span", "", `${withCommas(place + 1)} of ${withCommas(samples.length)} here`);
      addButton(bar, "›", () => turn(1)).ariaLabel = "Next sample on this point";
      addButton(bar, "See all", () => {
        choose(null);
        showInGallery(samples, "the samples on one point");
      });
    }
    addButton(bar, "Close", () => choose(null), "close");
    addCard(panel, data.cards[samples[place]]);
  }

  function choose(choice) {
    chosen = choice;
    panel.classList.toggle("open", chosen !== null);
    showInPanel(chosen);
    for (const redraw of redraws) redraw();
  }

  /** `samplesAt` gives the samples of the point in one of Plotly's events. */
  function listen(chart, samplesAt) {
    chart.on("plotly_hover", (event) => {
      const samples = samplesAt(event.points[0]);
      if (!narrowScreen.matches) showInPanel(samples.includes(chosenNumber()) ? chosen : { samples, place: 0 });
    });
    chart.on("plotly_unhover", () => showInPanel(chosen));
    chart.on("plotly_click", (event) => {
      choose({ samples: samplesAt(event.points[0]), place: 0 });
      // On a narrow screen the panel covers the lower half, so the chart moves to the upper half.
      if (narrowScreen.matches) chart.closest("figure").scrollIntoView();
      else panel.scrollIntoView({ block: "nearest" });
    });
  }

  function setUpMap(figure, map) {
    const chart = figure.querySelector(".map"), resetButton = figure.querySelector(".reset");
    let zoom = null, points = [];

    function draw() {
      const view = zoom ?? wholeView(map), smallest = map.samples.length > 100 ? 7 : 11;
      points = pointsOf(map, view);
      const sizeOf = (point) => (point.samples.length === 1 ? smallest : 11 + 9 * Math.log10(point.samples.length));
      const colourOf = ({ samples }) => (samples.every((it) => colours[it] === colours[samples[0]]) ? colours[samples[0]] : MIXED);
      const traces = [{
        x: points.map((point) => point.x),
        y: points.map((point) => point.y),
        text: points.map((point) => (point.samples.length > 1 ? `${point.samples.length}` : "")),
        mode: "markers+text",
        textfont: { color: themeColour("ink"), size: 10 },
        marker: { color: points.map(colourOf), size: points.map(sizeOf), opacity: 0.8, line: { color: themeColour("card"), width: 0.5 } },
        hoverinfo: "none",
      }];
      const marked = points.find((point) => point.samples.includes(chosenNumber()));
      if (marked) {
        const ring = { symbol: "circle-open", size: sizeOf(marked) + 10, color: themeColour("ink"), line: { width: 2.5 } };
        traces.push({ x: [marked.x], y: [marked.y], mode: "markers", marker: ring, hoverinfo: "skip" });
      }
      const [x, y] = map.explained.map((share, axis) => `component ${axis + 1}, ${Math.round(100 * share)}% of the variance`);
      const touchMode = zoom ? "pan" : false; // Until a map is zoomed, a finger on it scrolls the page.
      plot(chart, traces, {
        x, y,
        xaxis: { range: [...view.x], fixedrange: false },
        yaxis: { range: [...view.y], fixedrange: false },
        dragmode: narrowScreen.matches ? touchMode : "zoom",
      });
      resetButton.disabled = zoom === null;
      const stacked = points.length < map.samples.length ? ` on ${counted(points.length, "point")}. A number on a point counts its samples, and the point is grey if they differ in colour` : "";
      figure.querySelector(".count").textContent = `${counted(map.samples.length, "sample")}${stacked}.`;
    }

    function setZoom(view) {
      zoom = view;
      draw();
    }

    draw();
    redraws.push(draw);
    listen(chart, (point) => points[point.pointIndex].samples);
    chart.on("plotly_relayout", (change) => {
      const isZoom = Object.keys(change).some((name) => name.includes("axis.range"));
      if (isZoom) setZoom({ x: [...chart.layout.xaxis.range], y: [...chart.layout.yaxis.range] });
    });
    resetButton.addEventListener("click", () => setZoom(null));
    figure.querySelector(".zoom").addEventListener("click", () => {
      // It zooms in on the chosen sample, or else on the median, which an outlier does not pull away.
      const view = zoom ?? wholeView(map), place = map.samples.indexOf(chosenNumber());
      const halved = (axis) => {
        const [low, high] = view[axis], sorted = [...map[axis]].sort((a, b) => a - b);
        const unchosenCentre = zoom ? (low + high) / 2 : sorted[Math.floor(sorted.length / 2)];
        const centre = place >= 0 ? map[axis][place] : unchosenCentre;
        return [centre - (high - low) / 4, centre + (high - low) / 4];
      };
      setZoom({ x: halved("x"), y: halved("y") });
    });
  }

  /** Every sample's curve is drawn. Those of one colour are one trace with gaps, since many traces would be slow. */
  function setUpRewards(figure, field) {
    const chart = figure.querySelector(".rewards");
    const numbers = [...data.cards.keys()].filter((number) => data.cards[number].rewards[field]);

    function traceOf(someNumbers, line) {
      const trace = { x: [], y: [], customdata: [], mode: "lines", line, hoverinfo: "y" };
      for (const number of someNumbers) {
        const curve = data.cards[number].rewards[field];
        // A curve of one value is drawn as a level line.
        const shares = curve.length > 1 ? timesOf(curve).map((time) => time / (curve.length - 1)) : [0, 1];
        trace.x.push(...shares, null);
        trace.y.push(...(curve.length > 1 ? curve.y : [curve.y[0], curve.y[0]]), null);
        trace.customdata.push(...shares.map(() => number), null);
      }
      return trace;
    }

    function draw() {
      const width = numbers.length > 60 ? 0.8 : 1.5;
      const traces = [...new Set(numbers.map((number) => colours[number]))].map(
        (color) => traceOf(numbers.filter((number) => colours[number] === color), { color, width }),
      );
      if (numbers.includes(chosenNumber())) traces.push(traceOf([chosenNumber()], { color: themeColour("ink"), width: 3 }));
      plot(chart, traces, { x: "share of the video's length", y: "reward", xaxis: { tickformat: ".0%" } });
    }

    const notes = [`${counted(numbers.length, "curve")}, one for each sample.`];
    if (numbers.length < data.cards.length) notes.push(`The field is missing or unreadable in ${counted(data.cards.length - numbers.length, "sample")}.`);
    if (numbers.some((number) => data.cards[number].rewards[field].x)) notes.push(THINNED);
    figure.querySelector(".count").textContent = notes.join(" ");
    draw();
    redraws.push(draw);
    listen(chart, (point) => [point.customdata]);
  }

  function recolour() {
    const colouring = colourings[menu.selectedIndex].apply(), legend = section.querySelector("#legend");
    colours = colouring.colours;
    clear(legend);
    for (const [name, colour] of colouring.legend) {
      const entry = add(legend, "span");
      addSwatch(entry, colour);
      entry.append(name);
    }
    for (const redraw of redraws) redraw();
  }

  for (const { name } of colourings) add(menu, "option", "", name);
  menu.addEventListener("change", recolour);
  narrowScreen.addEventListener("change", recolour);
  drawInEachMode(recolour);
  darkMode.addEventListener("change", () => choose(chosen && { ...chosen }));
  section.querySelectorAll(".of-map").forEach((figure, place) => setUpMap(figure, data.maps[place]));
  section.querySelectorAll(".of-rewards").forEach((figure, place) => setUpRewards(figure, data.rewards[place]));
  showInPanel(null);
}

const explorerSection = document.getElementById("explorer");
if (explorerSection) setUpExplorer(explorerSection);
