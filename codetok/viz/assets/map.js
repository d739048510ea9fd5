// The token map. For a large text it is virtualised: only blocks near the viewport are rendered.

const MAX_EAGER_FRAGMENTS = 8000;
const OVERSCAN_PIXELS = 800;
// The top lines are inside the scroll padding, so selecting one would scroll the map up.
const SCROLL_PADDING_LINES = 3;
const LINE_PIXELS = 24;
const FRAGMENT_PIXELS = 32;
const MAX_HEIGHT_PIXELS = 1.5e7; // Just under the browsers' maximum element height.

/** Skip layout of an off-screen `node` to keep typing fast. Find-in-page still sees its text. */
function deferLayout(node, height) {
  node.style.contentVisibility = "auto";
  node.style.containIntrinsicHeight = `auto ${height}px`;
}

class TokenMap {
  #nodeToBlock = new WeakMap();
  #observer;
  /** The keyboard cursor: `{ columnIndex, fragment }`. */
  #cursor = null;
  #highlighted = null;

  constructor(root, inspector) {
    Object.assign(this, { root, inspector, blocks: [], body: root.querySelector(".blocks") });
    this.#observer = new IntersectionObserver((entries) => this.#onVisibility(entries), {
      root,
      rootMargin: `${OVERSCAN_PIXELS}px 0px`,
    });
    root.addEventListener("pointermove", (event) => {
      if (inspector.shouldInspectOnHover(event))
        this.#inspectToken(this.#getPosition(event.target));
    });
    root.addEventListener("pointerleave", () => {
      if (inspector.source === root) this.#inspectToken(this.#cursor);
    });
    root.addEventListener("click", (event) => this.#moveCursor(this.#getPosition(event.target)));
    root.addEventListener("keydown", (event) => this.#onKey(event));
    root.addEventListener("focus", () => {
      if (root.matches(":focus-visible")) this.#moveCursor(this.#getVisiblePosition());
    });
  }

  show(columns) {
    const { root, body } = this;
    const anchor = this.#getScrollAnchor();
    if (columns.length > 1) compareColumns(columns);
    this.columns = columns;
    this.blocks = planBlocks(columns);
    this.#cursor = this.#highlighted = null;
    this.inspector.clearIfShowing(root);
    this.#observer.disconnect();
    root.style.setProperty("--digits", String(this.blocks.at(-1)?.to ?? 0).length);

    const fragmentsPerLine = root.clientWidth / columns.length / FRAGMENT_PIXELS;
    const estimateHeight = ({ from, to, fragments }) =>
      LINE_PIXELS * Math.max(to - from, fragments / fragmentsPerLine);
    const scale = Math.min(
      1,
      MAX_HEIGHT_PIXELS / this.blocks.reduce((sum, b) => sum + estimateHeight(b), 0),
    );
    const isEager = columns.reduce((sum, c) => sum + c.texts.length, 0) <= MAX_EAGER_FRAGMENTS;
    const content = document.createDocumentFragment();
    const firstIndex = Math.max(0, this.blocks.indexOf(anchor && this.#findBlock(anchor)));
    let heightToFill = innerHeight;
    for (const [index, block] of this.blocks.entries()) {
      const height = estimateHeight(block) * scale;
      block.node = content.appendChild(createElement("div", "block"));
      block.node.style.height = `${height}px`;
      this.#nodeToBlock.set(block.node, block);
      const isVisible = index >= firstIndex && heightToFill > 0;
      if (index > firstIndex) heightToFill -= height;
      if (isEager || isVisible) this.#renderBlock(block);
      if (!isEager) this.#observer.observe(block.node);
      else if (!isVisible) deferLayout(block.node, height);
    }
    body.replaceChildren(content);
    this.#scrollToAnchor(anchor);
  }

  /** Run `change`, which may alter every row's height, and keep the same line at the top. */
  preserveScrollPosition(change) {
    const anchor = this.#getScrollAnchor();
    change();
    this.#scrollToAnchor(anchor);
  }

  /** Return `{ line, part, offset }`, not pixels: unrendered blocks have estimated heights. */
  #getScrollAnchor() {
    if (!this.root.scrollTop) return null;
    const viewportTop = this.root.getBoundingClientRect().top;
    const isBelowViewportTop = (node) => node.getBoundingClientRect().bottom > viewportTop;
    const block = this.blocks.find(({ node }) => isBelowViewportTop(node));
    this.#renderBlock(block);
    const rows = [...block.node.children];
    const index = Math.max(0, rows.findIndex(isBelowViewportTop));
    const offset = rows[index].getBoundingClientRect().top - viewportTop;
    return { line: block.from + index, part: block.part, offset };
  }

  #scrollToAnchor(anchor) {
    const { root } = this;
    const block = anchor && this.#findBlock(anchor);
    if (!block) return;
    const row = block.node.children[anchor.line - block.from] ?? block.node.lastChild;
    const offset = row.getBoundingClientRect().top - root.getBoundingClientRect().top;
    root.scrollTop += offset - anchor.offset;
  }

  /** Return the block with this `part` of `line`, or the preceding one if an edit removed it. */
  #findBlock({ line, part }) {
    return this.blocks.findLast((block) => (block.from - line || block.part - part) <= 0);
  }

  #onVisibility(entries) {
    for (const { target, isIntersecting, boundingClientRect } of entries) {
      if (isIntersecting) {
        this.#renderBlock(this.#nodeToBlock.get(target));
      } else if (target.firstChild) {
        target.style.height = `${boundingClientRect.height}px`;
        target.replaceChildren();
      }
    }
  }

  #renderBlock({ node, from, to, part }) {
    if (node.firstChild) return;
    for (let line = from; line < to; line++) {
      const row = createElement(
        "div",
        "row",
        ...this.columns.map((column) => column.draw(line, part)),
      );
      row.dataset.line = part ? "" : line + 1;
      node.append(row);
    }
    node.style.height = "";
    this.#updateHighlight();
  }

  #getPosition(target) {
    const token = target.closest(".token");
    if (!token) return null;
    const cell = token.parentElement;
    const columnIndex = [...cell.parentElement.children].indexOf(cell);
    return { columnIndex, fragment: Number(token.dataset.fragment) };
  }

  #inspectToken(position) {
    if (!position) return;
    const { columnIndex, fragment } = position;
    const column = this.columns[columnIndex];
    const index = column.tokens[fragment];
    const isSame =
      columnIndex === this.#highlighted?.columnIndex && index === this.#highlighted.index;
    if (isSame && this.inspector.source === this.root) return;
    this.#highlighted = { columnIndex, index };
    this.#updateHighlight();
    const { vocabulary, ids } = column;
    const shade = column.getShade(index);
    this.inspector.show(this.root, vocabulary, ids[index], { ids, index, shade });
  }

  #updateHighlight() {
    if (!this.#highlighted) return;
    const { columnIndex, index } = this.#highlighted;
    for (const token of this.body.querySelectorAll(".highlighted"))
      token.classList.remove("highlighted");
    for (const token of this.#findTokens(columnIndex, `[data-index="${index}"]`))
      token.classList.add("highlighted");
  }

  #findTokens(columnIndex, selector) {
    return this.body.querySelectorAll(`.cell:nth-child(${columnIndex + 1}) > ${selector}`);
  }

  #moveCursor(position) {
    if (!position) return;
    const column = this.columns[position.columnIndex];
    const line = column.findLine(position.fragment);
    const part = Math.floor((position.fragment - column.getLineStart(line)) / MAX_BLOCK_FRAGMENTS);
    this.#renderBlock(this.#findBlock({ line, part }));
    this.#cursor = position;
    this.#inspectToken(position);
    const [token] = this.#findTokens(
      position.columnIndex,
      `[data-fragment="${position.fragment}"]`,
    );
    token.scrollIntoView({ block: "nearest", inline: "nearest" });
  }

  /** Scan from `start` by `step` for the first fragment of a token other than `skippedToken`. */
  #seekToken(columnIndex, start, step, skippedToken = NO_TOKEN) {
    const tokens = this.columns[columnIndex]?.tokens ?? [];
    let fragment = start;
    while (tokens[fragment] === NO_TOKEN || tokens[fragment] === skippedToken) fragment += step;
    return fragment in tokens ? { columnIndex, fragment } : null;
  }

  #onKey(event) {
    if (event.key === "Enter") this.inspector.focus();
    const { columnIndex, fragment } = this.#cursor ?? { columnIndex: 0, fragment: 0 };
    const column = this.columns[columnIndex];
    const line = column.findLine(fragment);
    const seekInColumn = (step) =>
      this.#seekToken(columnIndex, fragment, step, column.tokens[fragment]);
    const seekAdjacentColumn = (step) =>
      this.#seekToken(columnIndex + step, this.columns[columnIndex + step]?.getLineStart(line), 1);
    const moves = {
      ArrowLeft: () => (event.shiftKey ? seekAdjacentColumn(-1) : seekInColumn(-1)),
      ArrowRight: () => (event.shiftKey ? seekAdjacentColumn(1) : seekInColumn(1)),
      ArrowUp: () =>
        this.#seekOnLine(columnIndex, line - 1, fragment - column.getLineStart(line), -1),
      ArrowDown: () =>
        this.#seekOnLine(columnIndex, line + 1, fragment - column.getLineStart(line), 1),
      Home: () => this.#seekToken(columnIndex, 0, 1),
      End: () => this.#seekToken(columnIndex, column.tokens.length - 1, -1),
    };
    if (!moves[event.key] || event.altKey || event.metaKey) return;
    event.preventDefault();
    const visiblePosition = event.key.startsWith("Arrow")
      ? this.#getVisiblePosition()
      : this.#cursor;
    this.#moveCursor(visiblePosition === this.#cursor ? moves[event.key]() : visiblePosition);
  }

  /** Return the cursor if it is visible, else a position near the top of the viewport. */
  #getVisiblePosition() {
    const cursor = this.#cursor;
    const [token] = cursor
      ? this.#findTokens(cursor.columnIndex, `[data-fragment="${cursor.fragment}"]`)
      : [];
    const box = token?.getBoundingClientRect();
    const viewport = this.root.getBoundingClientRect();
    if (box && box.bottom > viewport.top && box.top < viewport.bottom) return cursor;
    const columnIndex = cursor?.columnIndex ?? 0;
    const column = this.columns[columnIndex];
    const anchor = this.#getScrollAnchor();
    if (!anchor) return this.#seekToken(columnIndex, 0, 1);
    const partStart = column.getLineStart(anchor.line) + anchor.part * MAX_BLOCK_FRAGMENTS;
    const isLong = column.getLineLength(anchor.line) > MAX_BLOCK_FRAGMENTS;
    const start = isLong ? partStart : column.getLineStart(anchor.line + SCROLL_PADDING_LINES);
    return this.#seekToken(columnIndex, Math.min(start, column.tokens.length - 1), 1);
  }

  #seekOnLine(columnIndex, line, offset, step) {
    const column = this.columns[columnIndex];
    if (!(line in column.lineStarts)) return null;
    const fragment = column.getLineStart(line) + Math.min(offset, column.getLineLength(line) - 1);
    return this.#seekToken(columnIndex, fragment, step);
  }
}
