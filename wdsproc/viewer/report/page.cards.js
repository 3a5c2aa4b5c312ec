// One sample's card, from what cards.py made of it. The gallery, the maps and the duplicates all show these.

const VALUES_IN_VIEW = 4, CAPTIONS_IN_VIEW = 3, CHARACTERS_IN_VIEW = 300; // A click unfolds the rest.
const THINNED = "A long curve shows the lowest and the highest value of each stretch.";

/** `parent` must be in the page already, since Plotly measures a chart when it draws it. */
function addCard(parent, card) {
  const article = add(parent, "article", "card");
  addFilms(article, card.films);
  for (const sound of card.sounds) {
    const label = `${sound.field} of ${card.key}`;
    Object.assign(add(article, "audio"), { src: sound.address, controls: true, preload: "metadata", ariaLabel: label });
    add(article, "p", "note", sound.note);
  }
  add(article, "h3", "", card.key);
  if (card.removed) add(article, "p", "removed", card.removed);
  addCaptions(article, card.captions);
  for (const [field, curve] of Object.entries(card.rewards)) addReward(article, field, curve);
  for (const actions of card.actions) addActions(article, actions);
  addValues(article, [...card.labels, ...card.descriptions, ["shard", card.shard]]);
  for (const note of card.notes) add(article, "p", "note", note);
  for (const problem of card.problems) add(article, "p", "warning", problem);
}

/** Whether a card needs more room than one picture does. */
function isWide(card) {
  const hasCurves = card.actions.length > 0 || Object.keys(card.rewards).length > 0;
  const hasWideFilms = card.films.length > 1 || card.films.some((film) => film.width >= 1.9 * film.height);
  return hasCurves || hasWideFilms || card.sounds.length > 0;
}

function addFilms(article, films) {
  const row = add(article, "div", "films");
  for (const film of films) {
    const holder = add(row, "div");
    const image = add(holder, "img", Math.max(film.width, film.height) < 64 ? "tiny" : "");
    Object.assign(image, { src: film.address, alt: film.alt, width: film.width, height: film.height });
    if (film.note || films.length > 1) add(holder, "p", "note", film.note ? `${film.field}: ${film.note}` : film.field);
  }
}

function addFolded(parent, summary) {
  const details = add(parent, "details");
  add(details, "summary", "", summary);
  return details;
}

function addCaptions(article, captions) {
  for (const caption of captions.slice(0, CAPTIONS_IN_VIEW)) addLongText(add(article, "p", "caption"), caption);
  const more = captions.slice(CAPTIONS_IN_VIEW);
  if (more.length === 0) return;
  const details = addFolded(article, counted(more.length, "more caption"));
  for (const caption of more) addLongText(add(details, "p", "caption"), caption);
}

function addLongText(element, text) {
  if (text.length <= CHARACTERS_IN_VIEW) {
    element.textContent = text;
    return;
  }
  element.textContent = `${text.slice(0, CHARACTERS_IN_VIEW)}… `;
  addButton(element, "Show the rest", () => { element.textContent = text; }, "link");
}

function addValues(article, values) {
  const addList = (parent, rows) => {
    const list = add(parent, "dl");
    for (const [name, text] of rows) {
      const row = add(list, "div");
      add(row, "dt", "", name);
      addLongText(add(row, "dd"), text);
    }
  };
  const nInView = values.length === VALUES_IN_VIEW + 1 ? values.length : VALUES_IN_VIEW; // One line is not worth folding.
  addList(article, values.slice(0, nInView));
  const more = values.slice(nInView);
  if (more.length > 0) addList(addFolded(article, counted(more.length, "more value")), more);
}

function addReward(article, field, curve) {
  const legend = add(article, "div", "legend");
  const entry = add(legend, "span");
  addSwatch(entry, PALETTE[2]);
  entry.append(field);
  const trace = { x: timesOf(curve), y: curve.y, mode: curve.length > 1 ? "lines" : "markers", hoverinfo: "x+y", line: { color: PALETTE[2], width: 2 } };
  plot(add(article, "div", "reward"), [trace], { x: "time step", y: "reward" });
  if (curve.x) add(article, "p", "note", THINNED);
}

/** Dimensions often differ in scale, so a click on one in the legend shows it alone. */
function addActions(article, actions) {
  const chart = add(article, "div", "actions"), legend = add(article, "div", "legend");
  const colourOf = (place) => PALETTE[place % PALETTE.length];
  const isSecondUse = (place) => place >= PALETTE.length; // A colour's second use is told apart by dashes and rings.
  let alone = null;

  function draw() {
    const traces = [];
    actions.dims.forEach((dim, place) => {
      if (alone !== null && alone !== place) return;
      const original = actions.original[place], decoded = actions.decoded[place], color = colourOf(place);
      const line = { color, width: 1.5, dash: isSecondUse(place) ? "dash" : "solid" };
      const marker = { color, size: 4, symbol: isSecondUse(place) ? "circle-open" : "circle" };
      traces.push({ x: timesOf(original), y: original.y, name: `${dim}`, mode: "lines", line });
      traces.push({ x: timesOf(decoded), y: decoded.y, name: `${dim}, decoded`, mode: "markers", marker });
    });
    plot(chart, traces, { x: "time step", y: "action" });
    legend.querySelectorAll("button").forEach((button, place) => { button.ariaPressed = String(alone === place); });
  }

  add(legend, "span", "", "Dimension");
  actions.dims.forEach((dim, place) => {
    const button = addButton(legend, "", () => {
      alone = alone === place ? null : place;
      draw();
    }, "link");
    addSwatch(button, colourOf(place));
    button.append(isSecondUse(place) ? `${dim} (dashed)` : `${dim}`);
  });
  draw();

  const notes = [actions.original[0]?.length ? "Lines are the actions." : "The dataset did not keep the actions."];
  notes.push(`Dots are decoded from the ${counted(actions.n_tokens, "token")} in ${actions.field}.`);
  if (actions.n_dims > actions.dims.length) notes.push(`It shows only the first ${actions.dims.length} of ${actions.n_dims} dimensions.`);
  if (actions.decoded[0]?.x) notes.push(THINNED);
  add(article, "p", "note", notes.join(" "));
}
