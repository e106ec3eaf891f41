// The URL's fragment alone says which samples are shown, so that a link, a reload and Back all show the same.
// Each entry of the history also keeps where the reader was on the page.

const PREFIX = "#samples?";
const FILTERS = ["run", "versus", "subset", "group", "status", "outcome", "search"];
const TYPING_MILLISECONDS = 200;
const SCROLLING_MILLISECONDS = 150;

function stateIn(fragment) {
  return new URLSearchParams(fragment.startsWith(PREFIX) ? fragment.slice(PREFIX.length) : "");
}

// On a leaderboard, any of a model's runs stands for that model.
function idOf(data, given) {
  return Object.entries(data.models ?? {}).find(([, runs]) => runs.includes(given))?.[0] ?? given;
}

function queryOf(data, state) {
  const numberOf = (name, usual) => {
    const id = idOf(data, state.get(name));
    if (id && !data.ids.includes(id)) throw new Error(`the link names ${id}, which this report does not have`);
    return id ? data.ids.indexOf(id) : usual;
  };
  const texts = ["subset", "dimension", "value", "status", "outcome", "search"].map((name) => [name, state.get(name) ?? ""]);
  const page = Math.max(1, parseInt(state.get("page")) || 1);
  return { run: numberOf("run", 0), versus: numberOf("versus", ""), ...Object.fromEntries(texts), offset: (page - 1) * PAGE_ROWS };
}

function fillFilters(form, data) {
  data.ids.forEach((id, number) => {
    for (const name of ["run", "versus"]) form.elements[name].add(new Option(visible(data.labels[number]), id));
  });
  for (const benchmark of new Set(data.subsets.map(([name]) => name))) {
    form.elements.subset.add(new Option(benchmark, `${benchmark}/`));
    const subsets = data.subsets.filter(([name, subset]) => name === benchmark && !benchmark.endsWith(subset));
    for (const [, subset] of subsets) form.elements.subset.add(new Option(`\u00a0\u00a0${subset}`, `${benchmark}/${subset}`));
  }
  for (const [dimension, value, title] of data.groups) {
    form.elements.group.add(new Option(visible(title), JSON.stringify([dimension, value])));
  }
}

function showFilters(form, data, state) {
  const group = state.has("dimension") ? JSON.stringify([state.get("dimension"), state.get("value") ?? ""]) : "";
  const runs = { run: idOf(data, state.get("run")) ?? data.ids[0], versus: idOf(data, state.get("versus")) };
  const values = { ...Object.fromEntries(state), ...runs, group };
  for (const name of FILTERS) {
    const [field, value] = [form.elements[name], values[name] ?? ""];
    if (field.value !== value) field.value = value;
  }
}

function stateOfFilters(form, data) {
  const { group, ...values } = Object.fromEntries(new FormData(form));
  if (data.ids.length === 1 && !data.models) delete values.run;
  if (group) [values.dimension, values.value] = JSON.parse(group);
  return new URLSearchParams(Object.entries(values).filter(([, value]) => value));
}

// A file holds only some samples, and whether two runs differ at all is known only from their samples.
async function unlinkEmptyLists(data) {
  for (const link of document.querySelectorAll(`a[href^="${PREFIX}"]${data.url ? ".unsure" : ""}`)) {
    const page = await find(data, queryOf(data, stateIn(link.hash))).catch(() => ({ total: 0 }));
    if (page.total) continue;
    link.closest(".only-with-rows")?.remove();
    link.removeAttribute("href");
  }
}

// The browser would put the reader back before the samples are there, so the page does it. Returns the means.
function keepPosition() {
  const folds = [...document.querySelectorAll("main details")];
  let scrolling, isHeld = false;
  function save() {
    clearTimeout(scrolling);
    const position = { top: scrollY, folds: folds.map((fold) => fold.open) };
    // A write to the history can undo a Back that is under way, so none is made without need.
    if (!isHeld && JSON.stringify(position) !== JSON.stringify(history.state)) history.replaceState(position, "");
  }
  function saveWhenSettled() {
    clearTimeout(scrolling);
    scrolling = setTimeout(save, SCROLLING_MILLISECONDS);
  }
  history.scrollRestoration = "manual";
  addEventListener("scroll", saveWhenSettled);
  for (const name of ["click", "input"]) addEventListener(name, save, { capture: true });
  return {
    // While a list is being loaded, the page is too short for its position to mean anything.
    hold: () => (isHeld = true),
    release() {
      isHeld = false;
      saveWhenSettled();
    },
    restore(saved) {
      folds.forEach((fold, number) => (fold.open = saved.folds[number] ?? fold.open));
      scrollTo(0, saved.top);
    },
  };
}

function setUpSamples(data) {
  const [section, form, found, list, previous, next] = ["samples", "filters", "found", "rows", "previous", "next"].map((id) =>
    document.getElementById(id),
  );
  const inNavigation = document.querySelector("nav a[href='#samples']");
  const position = keepPosition();
  let state, total = 0, latest = 0, typing, isTyping = false;

  function remember(method) {
    history[method](history.state, "", PREFIX + state);
    inNavigation.href = PREFIX + state;
    position.release();
  }

  function openSamples() {
    return [...list.querySelectorAll("details[open]")];
  }

  // The sample that was opened last comes last in the link, which leads to it.
  function noteToggle({ target }) {
    const before = state.getAll("open");
    const others = before.filter((linked) => !isInPlace(target.dataset.sample, linked));
    const wasOpen = others.length < before.length;
    if (!target.isConnected || target.open === wasOpen) return;
    state.delete("open");
    for (const linked of others) state.append("open", linked);
    if (target.open) state.append("open", target.dataset.sample);
    // The next roll may put another model first.
    if (data.models && !state.has("run")) state.set("run", data.ids[0]);
    remember("replaceState");
  }

  function labelsOf(query) {
    return [query.run, query.versus].filter((number) => number !== "").map((number) => data.labels[number]);
  }

  // Open the linked samples that the page does not have in their old places. After a resume, a rescore or a roll, one
  // may be on another page, or no longer pass the filters. It is then put above the list.
  async function showMovedSamples(query, request) {
    const names = [];
    for (const linked of state.getAll("open")) {
      if (openSamples().some((own) => isInPlace(own.dataset.sample, linked))) {
        names.push(linked);
        continue;
      }
      const [row] = (await find(data, { ...query, sample: linked })).rows;
      if (request !== latest) return;
      if (!row) {
        const where = data.url ? "this run, whose rows may have changed." : "this file. The command “rolleval view” has all of a run's.";
        list.prepend(element("p", "alarm", visible(`The linked sample, ${linked}, is not in ${where}`)));
        names.push(linked);
        continue;
      }
      const name = nameOf(row, row.sides[0]);
      names.push(name);
      const details = rowOf(row, data, labelsOf(query), query.search, [name]);
      const listed = [...list.children].find((own) => own.dataset.sample === name);
      if (listed) {
        listed.replaceWith(details);
      } else {
        details.classList.add("linked");
        details.firstChild.append(element("small", "why", "This is the linked sample. It is not on this page of the list below."));
        list.prepend(details);
      }
    }
    state.delete("open");
    for (const name of names) state.append("open", name);
  }

  function scrollToLinked() {
    const linked = state.getAll("open").at(-1);
    const sample = linked && openSamples().find((own) => isInPlace(own.dataset.sample, linked));
    (sample || list.querySelector(".alarm") || section).scrollIntoView();
  }

  function showPage(page, query) {
    // A search that is still under way only adds rows, and those that are being read must stay as they are.
    for (const row of page.rows.slice(list.querySelectorAll("details:not(.linked)").length)) {
      list.append(rowOf(row, data, labelsOf(query), query.search, state.getAll("open")));
    }
    total = page.total;
    const range = `${query.offset + 1}–${query.offset + page.rows.length} of ${total.toLocaleString("en")}`;
    const words = page.rows.length ? range : total ? `This page lies beyond the ${total} that match.` : "No sample matches.";
    const share = `${Math.floor(100 * page.searched)}% searched…`;
    found.textContent = page.searched === 1 ? words : page.rows.length ? `${range} so far, ${share}` : share;
    // The buttons are only marked as disabled, since a disabled button would drop the keyboard's focus.
    previous.ariaDisabled = query.offset === 0;
    next.ariaDisabled = query.offset + PAGE_ROWS >= total;
  }

  // Load the list. `whenFilled` is called once no more rows will be added, unless a newer request has taken over.
  async function show(whenFilled = () => {}) {
    const request = ++latest;
    let isFilled = false;
    list.ariaBusy = "true";
    list.replaceChildren();
    found.textContent = "Looking…";
    try {
      const query = queryOf(data, state);
      for (let page; !(page?.searched === 1); ) {
        page = await find(data, query);
        if (request !== latest) return;
        showPage(page, query);
        if (!isFilled && (page.searched === 1 || page.rows.length === PAGE_ROWS)) {
          await showMovedSamples(query, request);
          if (request !== latest) return;
          isFilled = true;
          whenFilled();
        }
        if (page.rows.length) list.ariaBusy = "false";
      }
    } catch (error) {
      if (request !== latest) return;
      total = 0;
      found.textContent = `The samples cannot be shown: ${error.message}`;
      if (!isFilled) whenFilled();
    }
    list.ariaBusy = "false";
  }

  function showLocation() {
    clearTimeout(typing);
    const before = state;
    const saved = history.state;
    const isLinked = location.hash.startsWith(PREFIX);
    state = stateIn(location.hash);
    isTyping = false;
    showFilters(form, data, state);
    if (isLinked) inNavigation.href = location.hash;

    function goToPosition() {
      if (saved) position.restore(saved);
      else if (isLinked) scrollToLinked();
    }
    position.hold();
    const isShown = String(before) === String(state) && list.ariaBusy !== "true";
    if (isShown) {
      goToPosition();
      position.release();
      return;
    }
    show(() => {
      goToPosition();
      position.release();
    });
    goToPosition();
  }

  function turn(pages) {
    const page = queryOf(data, state).offset / PAGE_ROWS + 1 + pages;
    if (page < 1 || (pages > 0 && (page - 1) * PAGE_ROWS >= total)) return;
    state.delete("open");
    page > 1 ? state.set("page", page) : state.delete("page");
    isTyping = false;
    remember("pushState");
    show();
  }

  fillFilters(form, data);
  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("input", ({ target }) => {
    clearTimeout(typing);
    // A response that is still on its way is for the old filters, so it must be ignored.
    latest++;
    list.ariaBusy = "true";
    const isSearch = target.name === "search";
    const apply = () => {
      state = stateOfFilters(form, data);
      // All the letters of one search make one step for Back.
      remember(isSearch && isTyping ? "replaceState" : "pushState");
      isTyping = isSearch;
      show();
    };
    isSearch ? (typing = setTimeout(apply, TYPING_MILLISECONDS)) : apply();
  });
  list.addEventListener("toggle", noteToggle, { capture: true });
  previous.addEventListener("click", () => turn(-1));
  next.addEventListener("click", () => turn(1));
  // A link to the fragment that is already shown changes nothing, and names no element to scroll to.
  document.addEventListener("click", (event) => {
    if (event.target.closest(`a[href^="${PREFIX}"]`)?.hash !== location.hash) return;
    event.preventDefault();
    scrollToLinked();
  });
  addEventListener("popstate", showLocation);
  // A browser may put old values back into the boxes after the script has run.
  addEventListener("pageshow", () => showFilters(form, data, state));
  showLocation();
  unlinkEmptyLists(data);
}

const dataElement = document.getElementById("data");
if (dataElement) setUpSamples(JSON.parse(dataElement.textContent));
if (document.getElementById("withheld")) {
  for (const hint of document.querySelectorAll(".only-with-rows")) hint.remove();
  for (const link of document.querySelectorAll("a[href^='#samples']")) link.removeAttribute("href");
}
