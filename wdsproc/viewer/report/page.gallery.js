// The gallery with its search, and the pairs of duplicates. Both are shown a page at a time.

/** Connects a section's buttons to its list. Returns a function that takes new items and shows their first page. */
function paged(section, noun, addItem) {
  const list = section.querySelector(".items"), pagers = section.querySelectorAll(".pager");
  let items = [], page = 0;

  function draw() {
    const start = page * data.cards_per_page, shown = items.slice(start, start + data.cards_per_page);
    clear(list);
    for (const item of shown) addItem(list, item);
    for (const pager of pagers) {
      const range = `${withCommas(start + 1)}–${withCommas(start + shown.length)}`;
      pager.querySelector("span").textContent = shown.length ? `${range} of ${counted(items.length, noun)}` : `No ${noun}s`;
      pager.querySelector(".previous").disabled = page === 0;
      pager.querySelector(".next").disabled = start + shown.length === items.length;
      pager.classList.toggle("one-page", items.length <= data.cards_per_page);
    }
  }

  function turn(step) {
    page += step;
    draw();
    if (pagers[0].getBoundingClientRect().top < 0) section.scrollIntoView();
  }

  for (const pager of pagers) {
    pager.querySelector(".previous").addEventListener("click", () => turn(-1));
    pager.querySelector(".next").addEventListener("click", () => turn(1));
  }
  darkMode.addEventListener("change", draw);
  return (newItems) => {
    items = newItems;
    page = 0;
    draw();
  };
}

/** A test for cards. `name=value` asks for exactly that value, and any other query for all of its words. */
function matcher(query) {
  const wanted = query.trim().toLowerCase();
  const [, name, value] = wanted.match(/^(.+?)\s*=\s*(.*)$/) ?? [];
  const valueIn = (card) => card.labels.find(([its]) => its.toLowerCase() === name)?.[1].toLowerCase();
  if (name && data.cards.some((card) => valueIn(card) !== undefined)) return (card) => valueIn(card) === value;
  const words = wanted.split(/\s+/);
  return (card) => {
    const texts = [card.key, ...card.captions, ...card.labels.map(([, text]) => text), ...card.problems];
    const text = texts.join("\n").toLowerCase();
    return words.every((word) => text.includes(word));
  };
}

/** Returns a function that narrows the gallery to some samples, which a chart calls with their numbers. */
function setUpGallery(section) {
  const search = section.querySelector("#search"), chip = section.querySelector("#selection");
  const showCards = paged(section, "sample", addCard);
  let selection = null;

  function update() {
    const query = search.value.trim();
    const cards = (selection ? selection.map((number) => data.cards[number]) : data.cards).filter(matcher(query));
    const exact = cards.filter((card) => card.key === query);
    showCards([...exact, ...cards.filter((card) => card.key !== query)]);
    chip.hidden = selection === null;
    section.querySelector("#no-match").hidden = cards.length > 0;
  }

  search.addEventListener("input", update);
  chip.addEventListener("click", () => {
    selection = null;
    update();
  });
  section.classList.toggle("wide-cards", data.cards.slice(0, data.cards_per_page).some(isWide));
  update();

  return (numbers, description) => {
    selection = numbers;
    search.value = "";
    chip.textContent = `Only ${description}. Show all`;
    update();
    section.scrollIntoView();
  };
}

function addPair(list, pair) {
  const holder = add(list, "div", "pair");
  for (const [title, side] of [[`Removed, ${pair.match}`, pair.removed], ["It repeats", pair.original]]) {
    const half = add(holder, "div");
    add(half, "p", "note", title);
    if (side.card) {
      addCard(half, side.card);
    } else {
      const article = add(half, "article", "card");
      add(article, "h3", "", side.key);
      addValues(article, [["shard", side.shard]]);
      if (pair.removed.card) add(article, "p", "note", "It is not in the shards that the report was given. If dedup found it with --against, give the report the same --against.");
    }
  }
}

const gallerySection = document.getElementById("gallery"), duplicatesSection = document.getElementById("duplicates");
const showInGallery = gallerySection && setUpGallery(gallerySection);
if (data.pairs.length > 0) paged(duplicatesSection, "pair", addPair)(data.pairs);
