// Assigns tokens to lines, and groups lines into blocks for rendering.

const MAX_BLOCK_LINES = 60;
const MAX_BLOCK_FRAGMENTS = 1200;
const NO_TOKEN = -1;
const TAB_COLUMNS = 4;
const DOUBLE_WIDTH =
  /[\p{Ideographic}\p{Emoji_Presentation}\u3000-\u30ff\uac00-\ud7a3\uff01-\uff60]/gu;
// A text position is line * LINE_STRIDE + the byte offset in the line.
const LINE_STRIDE = 2 ** 28;

/** One tokenizer's column of the map. A multi-line token is split into one fragment per line. */
class Column {
  texts = [];
  tokens = [];
  lineStarts = [0];
  /** Per-token arrays, set by `compareColumns`. */
  shades = null;
  differs = null;

  constructor(vocabulary, { ids, startsSplit, drawn: cells }) {
    Object.assign(this, { vocabulary, ids, startsSplit });
    let index = 0;
    if (cells)
      for (const [isToken, text] of cells) this.#addFragments(isToken ? index++ : NO_TOKEN, text);
    else for (const id of ids) this.#addFragments(index++, vocabulary.getText(id));
    if (this.lineStarts.at(-1) === this.texts.length) this.lineStarts.pop();
  }

  #addFragments(token, text) {
    let start = 0;
    do {
      const lineEnd = text.indexOf("\n", start) + 1;
      this.texts.push(text.slice(start, lineEnd || text.length));
      this.tokens.push(token);
      if (lineEnd) this.lineStarts.push(this.texts.length);
      start = lineEnd || text.length;
    } while (start < text.length);
  }

  getLineStart(line) {
    return this.lineStarts[line] ?? this.texts.length;
  }

  getLineLength(line) {
    return this.getLineStart(line + 1) - this.getLineStart(line);
  }

  findLine(fragment) {
    return this.lineStarts.findLastIndex((start) => start <= fragment);
  }

  getShade(index) {
    return this.shades?.[index] ?? index % SHADE_COUNT;
  }

  /** Return token start and end positions. They are per line, so normalisation shifts one line. */
  computeSpans() {
    const [starts, ends] = [0, 0].map(() => new Float64Array(this.ids.length));
    let [line, position] = [0, 0];
    this.texts.forEach((text, fragment) => {
      const index = this.tokens[fragment];
      const start = position;
      position = text.endsWith("\n") ? ++line * LINE_STRIDE : position + countUtf8Bytes(text);
      if (index === NO_TOKEN) return;
      if (this.tokens[fragment - 1] !== index) starts[index] = start;
      ends[index] = position;
    });
    return { starts, ends };
  }

  /** Draw the fragments of `line`, or one `part` of a line that exceeds the block size. */
  draw(line, part) {
    const cell = createElement("div", "cell tokens");
    const start = this.getLineStart(line) + part * MAX_BLOCK_FRAGMENTS;
    const end = Math.min(this.getLineStart(line + 1), start + MAX_BLOCK_FRAGMENTS);
    for (let fragment = start; fragment < end; fragment++)
      cell.append(this.#drawFragment(fragment));
    alignWhitespace(cell, this.texts.slice(start, end).join(""));
    return cell;
  }

  #drawFragment(fragment) {
    const [index, text] = [this.tokens[fragment], this.texts[fragment]];
    if (index === NO_TOKEN) return drawText(createElement("span", "dropped"), text);
    const token = drawToken(this.vocabulary, this.ids[index], this.getShade(index), text);
    token.dataset.index = index;
    token.dataset.fragment = fragment;
    if (this.differs?.[index]) token.classList.add("differs");
    if (this.tokens[fragment - 1] === index) {
      token.classList.add("continued");
      return token;
    }
    if (this.startsSplit[index]) token.classList.add("starts-split");
    const hasSameLightness = index && this.getShade(index) % 2 === this.getShade(index - 1) % 2;
    if (hasSameLightness) token.classList.add("has-separator");
    // Label the last byte of a split character with the complete character.
    const { first } = findSplitCharacters(this.vocabulary, this.ids, index);
    const lastByte = first?.character && token.querySelectorAll(".byte")[first.bytesAfter - 1];
    if (lastByte && !NEEDS_MARKER.test(first.character))
      lastByte.dataset.character = first.character;
    return token;
  }
}

/** Set tab stops and indentation, which the browser can't compute across inline-block tokens. */
function alignWhitespace(cell, line) {
  const getTabWidth = (text) =>
    TAB_COLUMNS - (text.replace(DOUBLE_WIDTH, "xx").length % TAB_COLUMNS);
  const segments = line.split("\t");
  cell
    .querySelectorAll(".tab")
    .forEach((tab, index) => (tab.style.tabSize = getTabWidth(segments[index])));
  let remainingCharacters = line.match(/^[ \t]*/)[0].length;
  let indent = 0;
  for (const whitespace of remainingCharacters ? cell.querySelectorAll(".space, .tab") : []) {
    if (remainingCharacters <= 0) break;
    const { length } = whitespace.textContent;
    const columns = Number(whitespace.style.tabSize) || length;
    whitespace.classList.add("indent");
    whitespace.style.setProperty("--width", columns);
    remainingCharacters -= length;
    indent += columns;
  }
  cell.style.setProperty("--indent", indent);
}

/** Give tokens with the same span the same shade, and flag spans that some column lacks. */
function compareColumns(columns) {
  const cursors = columns.map((column) => {
    column.shades = new Uint8Array(column.ids.length);
    column.differs = new Uint8Array(column.ids.length);
    return { column, ...column.computeSpans(), index: 0, shade: SHADE_COUNT - 1 };
  });
  const getStart = ({ starts, index }) => starts[index] ?? Infinity;
  const getEnd = ({ ends, index }) => ends[index];
  for (;;) {
    const first = cursors.reduce((a, b) => (getStart(b) < getStart(a) ? b : a));
    if (getStart(first) === Infinity) return;
    const matching = cursors.filter(
      (cursor) => getStart(cursor) === getStart(first) && getEnd(cursor) === getEnd(first),
    );
    // An odd step changes the lightness. With four or more columns, no shade may be available.
    const isAvailable = (step) =>
      matching.every(({ shade }) => shade !== (first.shade + step) % SHADE_COUNT);
    const shade = (first.shade + ([1, 3, 2].find(isAvailable) ?? 1)) % SHADE_COUNT;
    for (const cursor of matching) {
      cursor.column.differs[cursor.index] = matching.length < cursors.length;
      cursor.column.shades[cursor.index++] = cursor.shade = shade;
    }
  }
}

/** Group lines into `{ from, to, part, fragments }` blocks that each render within one frame. */
function planBlocks(columns) {
  const lineCount = Math.max(...columns.map((column) => column.lineStarts.length));
  const blocks = [];
  let currentBlock = null;
  for (let line = 0; line < lineCount; line++) {
    const length = columns.reduce((max, column) => Math.max(max, column.getLineLength(line)), 0);
    if (length > MAX_BLOCK_FRAGMENTS) {
      for (let part = 0; part * MAX_BLOCK_FRAGMENTS < length; part++) {
        blocks.push({ from: line, to: line + 1, part, fragments: MAX_BLOCK_FRAGMENTS });
      }
      currentBlock = null;
      continue;
    }
    if (
      !currentBlock ||
      line - currentBlock.from === MAX_BLOCK_LINES ||
      currentBlock.fragments + length > MAX_BLOCK_FRAGMENTS
    ) {
      blocks.push((currentBlock = { from: line, part: 0, fragments: 0 }));
    }
    currentBlock.to = line + 1;
    currentBlock.fragments += length;
  }
  return blocks;
}
