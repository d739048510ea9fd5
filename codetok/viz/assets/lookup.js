// Id decoding and vocabulary search. vocabulary.py is the terminal implementation.

const RESULTS_PER_PAGE = 48;
const MAX_DECODED_CHIPS = 5000;
const TOKEN_STRING_MARKER = /[\u0100-\u0143▁]|^##/; // as in Ġself, ▁self and ##ing
const WHITESPACE_SYMBOLS = { "·": " ", "→": "\t", "↵": "\n", "←": "\r" }; // as displayed
const ESCAPES = { n: "\n", t: "\t", r: "\r", "\\": "\\" };

/** Return `{ ids }`, or `{ error }` with a message about the first invalid item. */
function parseIds(idsText, vocabulary, syntax) {
  const { name, size } = vocabulary;
  const list = idsText.match(syntax.inputIds)?.[1] ?? idsText;
  const unwrapped = list.replace(new RegExp(syntax.wrapper, "g"), " ");
  const fields = unwrapped.match(new RegExp(syntax.field, "g")) ?? [];
  for (const [index, field] of fields.entries()) {
    const item = `${field.slice(0, 40)} (item ${index + 1})`;
    const id = Number(field);
    if (field === "...") return { error: `${item} marks omitted ids. Print .tolist() instead.` };
    if (!/^-?[0-9]+$/.test(field)) {
      return { error: `${item} isn't an id. Enter integers separated by spaces or commas.` };
    }
    if (id < 0 || id >= size) {
      return { error: `Id ${item} is out of range: ${name} has ids 0 to ${size - 1}.` };
    }
    if (!vocabulary.has(id)) {
      return { error: `Id ${item} is unused: ${name} has no such token.` };
    }
  }
  return { ids: fields.map(Number) };
}

// A search input can't contain a newline, and code has both forms, so `\n` matches either one.
const decodeEscapes = (query) => query.replace(/\\([ntr\\])/g, (_, letter) => ESCAPES[letter]);
const restoreWhitespace = (query) =>
  decodeEscapes(query).replace(/[·→↵←]/g, (symbol) => WHITESPACE_SYMBOLS[symbol]);
const parseId = (query) => (/^\s*[0-9]+\s*$/.test(query) ? Number(query) : null);

/** Return matching ids: `query` as an id, then exact matches, then the other matches by id. */
function searchVocabulary(vocabulary, query, mode) {
  const idMatches = vocabulary.has(parseId(query)) ? [parseId(query)] : [];
  if (mode === "id" && query.trim()) return idMatches;
  const method = mode === "prefix" ? "startsWith" : "includes";
  const findMatches = (texts, needles) => {
    const [exact, others] = [[], []];
    texts.forEach((text, id) => {
      if (!vocabulary.has(id) || !needles.some((needle) => text[method](needle))) return;
      (needles.includes(text) ? exact : others).push(id);
    });
    return exact.concat(others);
  };
  let matches = findMatches(
    vocabulary.contents,
    [query, decodeEscapes(query)].map(toByteLevelString),
  );
  if (!matches.length)
    matches = findMatches(vocabulary.contents, [toByteLevelString(restoreWhitespace(query))]);
  if (!matches.length && TOKEN_STRING_MARKER.test(query))
    matches = findMatches(vocabulary.tokenStrings, [query]);
  return mode === "prefix" ? matches : [...new Set([...idMatches, ...matches])];
}

/** Return nodes that explain an empty search result and show how `query` is tokenized. */
function explainNoMatch(vocabulary, encoder, query, mode) {
  const { name, size } = vocabulary;
  const range = `${name} has ids 0 to ${size - 1}`;
  const isOutOfRange = parseId(query) >= size;
  if (mode === "id") {
    const isUnused = parseId(query) !== null && !isOutOfRange;
    const detail = isUnused ? `it is unused in ${name}` : range;
    return [`No token has the id “${query.trim()}”: ${detail}.`];
  }
  let reason = `No token ${mode === "prefix" ? "starts with" : "contains"} “${query}”`;
  reason += isOutOfRange ? `, and ${range}.` : ". Case and whitespace must match.";
  const ids = encoder?.encode(decodeEscapes(query).toWellFormed()).ids ?? [];
  if (!ids.length || ids.length > RESULTS_PER_PAGE) return [reason];
  const chips = ids.flatMap((id, index) => [" ", drawChip(vocabulary, id, index)]);
  return [`${reason} It encodes to ${pluralize(ids.length, "token")}:`, ...chips];
}

/** Populate `select`, and return a getter for the selected vocabulary. */
function initVocabularySelect(select, vocabularies, onChange) {
  select.append(...vocabularies.map(({ name }) => new Option(name)));
  select.hidden = vocabularies.length === 1;
  select.addEventListener("change", onChange);
  return () => vocabularies[select.selectedIndex];
}

/** `getTextIds(columnIndex)` returns the ids of the page's text for one tokenizer. */
function initDecoder(vocabularies, inspector, idSyntax, getTextIds) {
  const [input, output, select] = ["ids", "decoded", "decode-with"].map(getById);
  const chips = getById("decoded-tokens");
  const getVocabulary = initVocabularySelect(select, vocabularies, updateOutput);

  function updateOutput() {
    const { ids = [], error = "" } = parseIds(input.value, getVocabulary(), idSyntax);
    getById("decode-error").textContent = error;
    input.setAttribute("aria-invalid", Boolean(error));
    output.hidden = !ids.length;
    output.textContent = getVocabulary().decode(ids);
    const chipIds = ids.length <= MAX_DECODED_CHIPS ? ids : [];
    chips.replaceChildren(...chipIds.map(drawButton));
    inspector.clearIfShowing(chips);
  }

  function drawButton(id, index) {
    const button = createElement("button", "", drawChip(getVocabulary(), id, index));
    button.tabIndex = index ? -1 : 0;
    return button;
  }

  // Roving tabindex: there may be thousands of chips, so Tab stops at one and arrow keys move.
  chips.addEventListener("focusin", ({ target }) => {
    chips.querySelector('[tabindex="0"]').tabIndex = -1;
    target.tabIndex = 0;
  });
  chips.addEventListener("keydown", ({ key, target }) => {
    if (key === "ArrowLeft") target.previousSibling?.focus();
    if (key === "ArrowRight") target.nextSibling?.focus();
  });

  input.addEventListener("input", updateOutput);
  getById("use-ids").addEventListener("click", () => {
    input.value = getTextIds(select.selectedIndex).join(", ");
    updateOutput();
  });
  inspector.attachTo(chips, getVocabulary);
  updateOutput();
}

function initSearch(vocabularies, inspector, encoders) {
  const [query, mode, results] = ["query", "search-mode", "results"].map(getById);
  const getVocabulary = initVocabularySelect(getById("search-in"), vocabularies, runSearch);
  let [matches, page] = [[], 0];

  function runSearch() {
    matches = searchVocabulary(getVocabulary(), query.value, mode.value);
    getById("result-count").textContent = pluralize(matches.length, "token");
    const { encoder } = encoders[vocabularies.indexOf(getVocabulary())];
    const reason = matches.length
      ? []
      : explainNoMatch(getVocabulary(), encoder, query.value, mode.value);
    getById("no-match").replaceChildren(...reason);
    showPage(0);
  }

  function showPage(pageIndex) {
    const pageCount = Math.max(1, Math.ceil(matches.length / RESULTS_PER_PAGE));
    if (pageIndex < 0 || pageIndex >= pageCount) return;
    page = pageIndex;
    const pageIds = matches.slice(page * RESULTS_PER_PAGE, (page + 1) * RESULTS_PER_PAGE);
    const drawResult = (id) =>
      createElement(
        "button",
        "",
        drawRunLengthChip(getVocabulary(), id),
        createElement("span", "number", String(id)),
      );
    results.replaceChildren(...pageIds.map(drawResult));
    inspector.clearIfShowing(results);
    getById("page-number").textContent =
      `Page ${formatNumber(page + 1)} of ${formatNumber(pageCount)}`;
    // Use aria-disabled, because a `disabled` button loses keyboard focus.
    getById("previous-page").setAttribute("aria-disabled", page === 0);
    getById("next-page").setAttribute("aria-disabled", page === pageCount - 1);
  }

  query.addEventListener("input", runSearch);
  mode.addEventListener("change", runSearch);
  getById("previous-page").addEventListener("click", () => showPage(page - 1));
  getById("next-page").addEventListener("click", () => showPage(page + 1));
  inspector.attachTo(results, getVocabulary);
  runSearch();
}
