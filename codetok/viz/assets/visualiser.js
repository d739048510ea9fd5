// The page's entry point: connects the text box, the token counts, the map and its toggles.

const MAX_IMMEDIATE_CHARACTERS = 50_000;
const MAX_EXPANDED_CHARACTERS = 200_000;
const DEBOUNCE_MS = 250;
const MAX_HISTORY_ENTRIES = 20;
const LINE_ENDINGS = { LF: "\n", CRLF: "\r\n", CR: "\r" };

const data = JSON.parse(getById("data").textContent);
const vocabularies = data.tokenizers.map((tokenizer) => new Vocabulary(tokenizer));
const encoders = data.tokenizers.map((entry, columnIndex) =>
  createVerifiedEncoder(vocabularies[columnIndex], entry),
);
const inspector = new Inspector();
const tokenMap = new TokenMap(getById("map"), inspector);
const [textBox, lineEndingSelect] = ["text", "line-ends"].map(getById);

/** One encoding per tokenizer; null if the page can't encode the edited text with it. */
let encodings;

function renderEncodings(text, newEncodings) {
  encodings = newEncodings;
  const columns = newEncodings.flatMap((encoding, columnIndex) =>
    encoding ? [new Column(vocabularies[columnIndex], encoding)] : [],
  );
  const byteCount = utf8Encoder.encode(text).length;
  const characterCount = text.length - (text.match(/[\ud800-\udbff]/g)?.length ?? 0);
  getById("text-size").textContent =
    `${pluralize(characterCount, "character")} · ${pluralize(byteCount, "byte")}`;
  getById("counts").replaceChildren(
    ...newEncodings.map((_, columnIndex) => drawCount(columnIndex, text, byteCount)),
  );
  getById("map").style.setProperty("--columns", columns.length);
  getById("column-names").hidden = vocabularies.length === 1;
  const names = columns.map(({ vocabulary }) => createElement("div", "", vocabulary.name));
  getById("column-names").replaceChildren(...names);
  tokenMap.show(columns);
}

function drawCount(columnIndex, text, byteCount) {
  const [vocabulary, encoding] = [vocabularies[columnIndex], encodings[columnIndex]];
  const name = createElement("span", "name", vocabulary.name);
  if (!encoding) {
    return createElement("li", "", name, createElement("p", "muted", "Can't encode edited text."));
  }
  const count = encoding.ids.length;
  const counts = encodings.flatMap((entry) => (entry ? [entry.ids.length] : []));
  const [minCount, maxCount] = [Math.min(...counts), Math.max(...counts)];
  const bar = createElement("div", "bar");
  bar.style.width = `${(100 * count) / (maxCount || 1)}%`;
  bar.hidden = vocabularies.length === 1;
  const details = createElement("p", "muted", `${formatNumber(vocabulary.size)} ids`);
  if (count) details.prepend(`${(byteCount / count).toFixed(2)} bytes/token · `);
  if (count > minCount) details.prepend(`${formatNumber(count - minCount)} more · `);
  else if (count < maxCount) details.prepend(createElement("b", "good", "✓ fewest"), " · ");
  if (!(encoding.roundTrips ?? vocabulary.decode(encoding.ids) === text)) {
    details.append(" · ", createElement("span", "bad", "changes the text"));
  }
  const total = createElement("strong", "token-count number", formatNumber(count));
  return createElement("li", "", name, total, bar, details);
}

/** Apply the selected line ending, because a textarea normalises every line ending to LF. */
const applyLineEnding = (text) => text.replaceAll("\n", LINE_ENDINGS[lineEndingSelect.value]);

/** Select the most frequent line ending in `text`. Return a notice if the endings are mixed. */
function detectLineEnding(text) {
  const countOccurrences = (ending) => text.split(ending).length - 1;
  const CRLF = countOccurrences("\r\n");
  const counts = { LF: countOccurrences("\n") - CRLF, CRLF, CR: countOccurrences("\r") - CRLF };
  const usedKinds = Object.keys(counts).filter((kind) => counts[kind]);
  if (usedKinds.length)
    lineEndingSelect.value = usedKinds.reduce((a, b) => (counts[b] > counts[a] ? b : a));
  if (usedKinds.length < 2) return "";
  const countLabels = usedKinds.map((kind) => `${formatNumber(counts[kind])} ${kind}`);
  const summary = new Intl.ListFormat("en-GB").format(countLabels);
  return `The text had ${summary} line endings. Editing converted all to the selected type.`;
}

function encodeEditedText() {
  const text = applyLineEnding(textBox.value.toWellFormed());
  const errorMessage = getById("text-error");
  const showError = (reason) => {
    errorMessage.textContent = `${reason}, so the map shows the previous text.`;
  };
  errorMessage.textContent = "";
  if (utf8Encoder.encode(text).length > data.maxBytes) {
    showError(`The text exceeds the limit of ${data.maxBytes / 1e6} MB`);
    return;
  }
  try {
    renderEncodings(
      text,
      encoders.map(({ encoder }) => encoder?.encode(text) ?? null),
    );
  } catch (error) {
    if (!(error instanceof RangeError)) throw error;
    showError("One word is too long for this browser's regex engine");
  }
}

function initEditor() {
  const notes = encoders.flatMap(({ disabledReason }, columnIndex) =>
    disabledReason
      ? [`Live encoding is disabled for ${vocabularies[columnIndex].name}: ${disabledReason}.`]
      : [],
  );
  getById("encoder-notes").append(...notes.map((note) => createElement("p", "note", note)));
  lineEndingSelect.disabled = textBox.readOnly = notes.length === encoders.length;
  getById("self-test-passed").hidden = textBox.readOnly;
  // Layout of a large textarea dominates the page load time, so defer it until focus.
  textBox.classList.toggle("collapsed", data.text.length > MAX_EXPANDED_CHARACTERS);
  textBox.addEventListener("focus", () => textBox.classList.remove("collapsed"));
  textBox.value = data.text;
  let notice = detectLineEnding(data.text);
  // The browser's undo restores only the text, so record the line ending of each version.
  const lineEndingHistory = new Map();
  const recordLineEnding = () => {
    lineEndingHistory.delete(textBox.value);
    lineEndingHistory.set(textBox.value, { kind: lineEndingSelect.value, notice });
    if (lineEndingHistory.size > MAX_HISTORY_ENTRIES)
      lineEndingHistory.delete(lineEndingHistory.keys().next().value);
  };
  const onInsert = (event) => {
    if (textBox.readOnly) return;
    recordLineEnding();
    const { value, selectionStart, selectionEnd } = textBox;
    const unselected = value.slice(0, selectionStart) + value.slice(selectionEnd);
    const retained = event.type === "paste" ? unselected : value;
    const inserted = (event.clipboardData ?? event.dataTransfer).getData("text/plain");
    notice = detectLineEnding(applyLineEnding(retained) + inserted) || (retained ? notice : "");
  };
  textBox.addEventListener("paste", onInsert);
  textBox.addEventListener("drop", onInsert);
  let debounceTimer;
  const onEdit = ({ inputType = "" }) => {
    const savedState = inputType.startsWith("history") && lineEndingHistory.get(textBox.value);
    if (savedState) {
      lineEndingSelect.value = savedState.kind;
      notice = savedState.notice;
    }
    if (inputType.startsWith("insertFrom")) recordLineEnding();
    if (!textBox.value) notice = "";
    getById("line-end-notice").textContent = notice;
    clearTimeout(debounceTimer);
    if (textBox.value.length <= MAX_IMMEDIATE_CHARACTERS) encodeEditedText();
    else debounceTimer = setTimeout(encodeEditedText, DEBOUNCE_MS);
  };
  textBox.addEventListener("input", onEdit);
  lineEndingSelect.addEventListener("change", onEdit);
}

function initToggles() {
  for (const button of document.querySelectorAll("[data-switch]")) {
    const name = button.dataset.switch;
    const target = name === "high-contrast" ? document.documentElement : getById("map");
    button.setAttribute("aria-pressed", target.classList.contains(name));
    button.addEventListener("click", () => {
      tokenMap.preserveScrollPosition(() => target.classList.toggle(name));
      button.setAttribute("aria-pressed", target.classList.contains(name));
    });
  }
}

initToggles();
renderEncodings(
  data.text,
  data.tokenizers.map((tokenizer) => tokenizer.encoded),
);
initDecoder(
  vocabularies,
  inspector,
  data.idSyntax,
  (columnIndex) => encodings[columnIndex]?.ids ?? [],
);
initSearch(vocabularies, inspector, encoders);
initEditor();
