// The list of runs and a run's progress keep themselves up to date.

const UPDATE_MILLISECONDS = 2000;

function isSamePart(shown, fresh) {
  return shown.nodeName === fresh.nodeName && shown.id === fresh.id && shown.className === fresh.className;
}

// Change only what differs, so that the reader's selection, focus and scrolling stay where they are.
function patch(shown, fresh) {
  if (shown.nodeType !== Node.ELEMENT_NODE) {
    if (shown.data !== fresh.data) shown.data = fresh.data;
    return;
  }
  // The button may be saying that it has copied.
  if (shown.matches(".copy")) return;
  for (const name of new Set([...shown.getAttributeNames(), ...fresh.getAttributeNames()])) {
    if (!fresh.hasAttribute(name)) shown.removeAttribute(name);
    else if (shown.getAttribute(name) !== fresh.getAttribute(name)) shown.setAttribute(name, fresh.getAttribute(name));
  }
  const remaining = [...shown.childNodes];
  for (const child of [...fresh.childNodes]) {
    // Any text is like any other, so looking ahead for one would drop the elements on the way.
    const candidates = child.nodeType === Node.ELEMENT_NODE ? remaining : remaining.slice(0, 1);
    const position = candidates.findIndex((own) => isSamePart(own, child));
    if (position < 0) {
      shown.insertBefore(child, remaining[0] ?? null);
      continue;
    }
    for (const passed of remaining.splice(0, position)) passed.remove();
    patch(remaining.shift(), child);
  }
  for (const passed of remaining) passed.remove();
}

async function updateLive(live, ticks = []) {
  const query = new URLSearchParams(location.search);
  for (const id of ticks) query.append("ticked", id);
  const response = await fetch(`${location.origin}${location.pathname}?${query}`, { headers: { "X-Rolleval-Update": "1" } });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const fresh = page.getElementById("live");
  if (!fresh) throw new Error(page.querySelector(".alarm")?.textContent ?? response.statusText);
  patch(live, fresh);
}

function keepCurrent(update) {
  const warning = document.getElementById("offline");
  async function repeat() {
    try {
      if (!document.hidden) await update();
      warning.hidden = true;
    } catch (error) {
      warning.textContent = `This page is no longer current: ${error.message}`;
      warning.hidden = false;
    }
    setTimeout(repeat, UPDATE_MILLISECONDS);
  }
  setTimeout(repeat, UPDATE_MILLISECONDS);
}

// The ticks are kept for the tab, so that they outlast paging, sorting and searching. Returns what updates the list.
function keepTicks(form, live) {
  const ticks = () => JSON.parse(sessionStorage.getItem("ticks") ?? "[]");
  function show() {
    const chosen = ticks();
    for (const box of form.querySelectorAll("[name=run]")) box.checked = chosen.includes(box.value);
    document.getElementById("chosen").textContent = `${chosen.length} chosen.`;
  }
  function save(chosen) {
    sessionStorage.setItem("ticks", JSON.stringify(chosen));
    show();
  }
  // A ticked run may be on another page, so only the server can tell that it has gone.
  async function update() {
    await updateLive(live, ticks());
    const gone = live.dataset.gone.split(" ");
    save(ticks().filter((id) => !gone.includes(id)));
  }
  form.addEventListener("change", ({ target }) => {
    save([...ticks().filter((id) => id !== target.value), ...(target.checked ? [target.value] : [])]);
  });
  form.addEventListener("reset", () => save([]));
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    update().finally(() => form.submit());
  });
  form.addEventListener("formdata", ({ formData }) => {
    formData.delete("run");
    for (const id of ticks()) formData.append("run", id);
  });
  addEventListener("pageshow", show);
  return update;
}

const liveElement = document.getElementById("live");
const compareForm = document.getElementById("compare");
if (liveElement) keepCurrent(compareForm ? keepTicks(compareForm, liveElement) : () => updateLive(liveElement));
