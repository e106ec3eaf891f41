// Find samples and lay them out. Prompts and replies only ever reach the page as text nodes.

const PAGE_ROWS = 20;
const HASH_DIGITS = 12;
const SEARCH_SECONDS = 0.4;
const TEXTS = { reasoning: "Thinking", reply: "Reply", error: "Error", judge_reply: "The judge's reply" };
const HIDDEN_CHARACTERS = /[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

function visible(text) {
  return text.replace(HIDDEN_CHARACTERS, (hidden) => "\\u" + hidden.charCodeAt(0).toString(16).padStart(4, "0"));
}

function outcomeOf(side) {
  return side.acc === undefined ? "unscored" : side.acc === 1 ? "right" : "wrong";
}

function lacksReply(side) {
  return side.status === "failed" && side.acc === undefined;
}

function differ(first, second) {
  if (lacksReply(first) || lacksReply(second)) return false;
  const isSameQuestion = first.row_hash === second.row_hash && first.target === second.target;
  return isSameQuestion && (first.acc === undefined ? first.answer !== second.answer : first.acc !== second.acc);
}

// Russian is often written with е for ё, so each of the two finds both.
function patternOf(search) {
  const escaped = search.normalize("NFC").replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
  return new RegExp(`(${escaped.replace(/[её]/giu, "[её]\u0308?")})`, "iu");
}

// A link names a sample by its row's hash, which stays when a new revision moves the row. See `SampleIndex.named`.
function nameOf(row, side) {
  const hash = `h${side.row_hash.slice(0, HASH_DIGITS)}`;
  const rewording = row.rewording ? [`w${row.rewording}`] : [];
  return [row.benchmark, row.subset, row.place, row.repeat, row.rotation, ...rewording, hash].join("/");
}

// A link may lack the hash, and then means whichever row is in that place.
function isInPlace(name, linked) {
  return name === linked || name.startsWith(`${linked}/h`);
}

function isSameRow(name, linked) {
  const withoutPlace = (own) => own.replace(/\/\d+(\/\d+\/\d+(?:\/w\d+)?\/h\w+)$/, "$1");
  return withoutPlace(name) === withoutPlace(linked);
}

function find(data, query) {
  if (data.url) return findServed(data.url, query);
  return query.sample ? findEmbeddedSample(data.rows, query) : findEmbedded(data.rows, query);
}

async function findEmbeddedSample(rows, query) {
  const first = (isMeant) => rows.find((row) => row.sides[query.run] && isMeant(nameOf(row, row.sides[query.run]), query.sample));
  const row = first(isInPlace) ?? first(isSameRow);
  if (!row) return { rows: [] };
  const sides = [row.sides[query.run], row.sides[query.versus]].filter((side) => side?.row_hash === row.sides[query.run].row_hash);
  return { rows: [{ ...row, sides: sides.map((side) => ({ prompt: row.prompt, ...side })) }] };
}

async function findEmbedded(rows, query) {
  const pattern = patternOf(query.search);
  const found = [];
  for (const row of rows) {
    const sides = [query.run, query.versus].filter((number) => number !== "").map((number) => row.sides[number]);
    const [first, other] = sides;
    if (sides.includes(null) || (other && !differ(first, other))) continue;
    const name = `${row.benchmark}/${row.subset}`;
    if (query.subset && name !== query.subset && `${row.benchmark}/` !== query.subset) continue;
    if (query.dimension && row.groups[query.dimension] !== query.value) continue;
    if (query.status && first.status !== query.status) continue;
    if (query.outcome && outcomeOf(first) !== query.outcome) continue;
    const whole = sides.map((side) => ({ prompt: row.prompt, ...side }));
    const has = (side) => ["prompt", ...Object.keys(TEXTS)].some((key) => pattern.test(side[key] ?? ""));
    if (!query.search || whole.some(has)) found.push({ ...row, sides: whole });
  }
  return { total: found.length, rows: found.slice(query.offset, query.offset + PAGE_ROWS), searched: 1 };
}

async function findServed(url, query) {
  const parameters = new URLSearchParams({ ...query, count: PAGE_ROWS, seconds: SEARCH_SECONDS });
  const response = await fetch(`${location.origin}${url}&${parameters}`);
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

function textBlock(title, text, needle) {
  const block = element("pre", "");
  block.tabIndex = 0;
  (needle ? visible(text).split(patternOf(needle)) : [visible(text)]).forEach((piece, index) => {
    block.append(index % 2 ? element("mark", "", piece) : piece);
  });
  return [element("h4", "", title), block];
}

function markOf(side, label) {
  const outcome = outcomeOf(side);
  const said = side.status === "answered" ? side.answer : lacksReply(side) ? "no reply yet" : side.status;
  const sign = { right: "✓", wrong: "✗", unscored: "○" }[outcome];
  return element("span", `mark ${outcome}`, `${sign} ${visible(label)}: ${outcome === "unscored" ? "" : outcome + ", "}${said}`);
}

function likelihoodsOf(side) {
  const probabilities = JSON.parse(side.option_probabilities);
  const line = ([letter, logprob]) =>
    `${letter}  ${(100 * (probabilities[letter] ?? 0)).toFixed(1).padStart(5)}%  ` +
    (logprob === null ? "not listed" : `log-probability ${logprob.toFixed(2)}`);
  return Object.entries(JSON.parse(side.option_logprobs)).map(line).join("\n");
}

function sideOf(side, label, showsPrompt, needle) {
  const facts = [`Status: ${lacksReply(side) ? "no reply yet" : side.status}`, `answer: ${side.answer ?? "none"}`, `key: ${side.target ?? "withheld"}`];
  if (side.exact_match !== undefined) facts.push(`exact_match: ${side.exact_match}`);
  if (side.judge_status) facts.push(`judge: ${side.judge_score ?? side.judge_status}`);
  const titles = Object.entries(showsPrompt ? { prompt: "Prompt", ...TEXTS } : TEXTS);
  const blocks = titles.flatMap(([key, title]) => (side[key] === undefined ? [] : textBlock(title, side[key], needle)));
  if (side.option_logprobs) blocks.push(...textBlock("Options", likelihoodsOf(side)));
  const heading = element("p", "", element("b", "", visible(label)));
  return element("div", "", heading, ...blocks, element("p", "hint", facts.join(" · ")));
}

function groupsOf(row, data) {
  const isOfRow = ([dimension, value]) => row.groups[dimension] === value;
  return visible(data.groups.filter(isOfRow).map(([, , title]) => title).join(" · "));
}

function rowOf(row, data, labels, needle, openSamples) {
  const [first] = row.sides;
  const variant = ["rewording", "repeat", "rotation"].filter((kind) => row[kind]).map((kind) => `, ${kind} ${row[kind]}`).join("");
  const preview = visible((first.reply || first.error || "").slice(0, 240));
  const summary = element("summary", "", element("b", "", `${row.subset} row ${row.row_id}${variant}`), " ");
  row.sides.forEach((side, index) => summary.append(markOf(side, labels[index]), " "));
  summary.append(element("small", "", `key ${first.target ?? "withheld"}`));
  summary.append(element("small", "groups", groupsOf(row, data)), element("small", "preview", preview));
  const details = element("details", "card", summary);
  details.dataset.sample = nameOf(row, first);
  const fill = () => {
    const isShared = row.sides.every((side) => side.prompt === first.prompt);
    const sides = row.sides.map((side, index) => sideOf(side, labels[index], !isShared, needle));
    details.append(...(isShared ? textBlock("Prompt", first.prompt, needle) : []), element("div", "sides", ...sides));
  };
  // An open sample is filled at once, since the page must have its whole height before it is scrolled.
  details.open = openSamples.some((linked) => isInPlace(details.dataset.sample, linked));
  if (details.open) fill();
  else details.addEventListener("toggle", fill, { once: true });
  return details;
}
