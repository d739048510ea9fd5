// The inspector panel: the id, bytes and merges of one token.

const KIND_NOTES = {
  special: "A special token. It is matched atomically, before BPE merges.",
  added: "An added token. It is matched atomically, before BPE merges.",
  unknown: "The unknown token. It replaces out-of-vocabulary text.",
};

class Inspector {
  #panel = getById("inspector");
  #body = getById("inspected");
  #placeholder = this.#body.firstElementChild;
  /** The container of the displayed token. It has the class `inspected` while it is the source. */
  source = null;
  #previousFocus = null;

  constructor() {
    this.#panel.addEventListener("focusin", ({ relatedTarget }) => {
      if (!this.#panel.contains(relatedTarget)) this.#previousFocus = relatedTarget;
      if (this.#panel.matches(":focus-visible")) this.#panel.scrollIntoView({ block: "nearest" });
    });
    getById("close-inspector").addEventListener("click", () => this.#dismiss(true));
    addEventListener(
      "keydown",
      ({ key }) => key === "Escape" && this.#dismiss(this.#isBottomSheet),
    );
  }

  /** On a narrow screen, the panel is a bottom sheet that overlays the page. */
  get #isBottomSheet() {
    return getComputedStyle(this.#panel).position === "fixed";
  }

  /** Ignore touch movement, which is scrolling, and sheet mode, which would cover the token. */
  shouldInspectOnHover(event) {
    return event.pointerType !== "touch" && !this.#isBottomSheet;
  }

  /** Show token `id`. `context` is `{ ids, index, shade }` if the token is part of a text. */
  show(source, vocabulary, id, context) {
    this.#setContent(source, vocabulary.name, [
      createElement("div", "token-preview", drawChip(vocabulary, id, context?.shade)),
      drawDetails(vocabulary, id, context),
      ...drawMergeHistory(vocabulary, id),
    ]);
  }

  /** Clear the panel if its token came from `source`. */
  clearIfShowing(source) {
    if (source === this.source) this.#setContent(null, "", [this.#placeholder]);
  }

  focus() {
    this.#panel.focus();
  }

  /** Inspect the tokens inside `root` on hover, focus and click. */
  attachTo(root, getVocabulary) {
    const inspectTarget = (target) => {
      const token = target.closest(".token") ?? target.closest("button")?.querySelector(".token");
      if (token) this.show(root, getVocabulary(), Number(token.dataset.id));
      return token;
    };
    const selectTarget = ({ target }) =>
      inspectTarget(target)?.scrollIntoView({ block: "nearest" });
    root.addEventListener("pointerover", (event) => {
      if (this.shouldInspectOnHover(event)) inspectTarget(event.target);
    });
    root.addEventListener("pointerleave", () => {
      if (this.source === root && root.matches(":focus-within"))
        inspectTarget(document.activeElement);
    });
    root.addEventListener("focusin", (event) => {
      if (event.target.matches(":focus-visible")) selectTarget(event);
    });
    root.addEventListener("click", (event) => {
      event.target.closest("button")?.focus({ preventScroll: true }); // Safari doesn't on click.
      selectTarget(event);
      const isKeyboardClick = event.detail === 0;
      if (isKeyboardClick) this.focus();
    });
  }

  #setContent(source, name, parts) {
    this.source?.classList.remove("inspected");
    source?.classList.add("inspected");
    this.source = source;
    getById("inspected-in").textContent = name;
    this.#body.replaceChildren(...parts);
    this.#panel.scrollTop = 0;
    document.documentElement.classList.toggle("inspecting", Boolean(source));
  }

  #dismiss(alwaysClose) {
    const hadFocus = this.#panel.matches(":focus-within");
    if (hadFocus) this.#previousFocus?.focus({ preventScroll: true });
    if (alwaysClose || !hadFocus) this.clearIfShowing(this.source);
  }
}

function drawDetails(vocabulary, id, context) {
  const bytes = vocabulary.getBytes(id);
  const hexBytes = Array.from(bytes, (byte) => formatHex(byte)).join(" ");
  const details = [
    ["Id", String(id)],
    [bytes.length === 1 ? "Byte" : `${bytes.length} bytes`, hexBytes],
    ["Token string", vocabulary.tokenStrings[id]],
  ];
  if (context) {
    const { first, last } = findSplitCharacters(vocabulary, context.ids, context.index);
    const splitCharacters = new Set([first?.character, last?.character].filter(Boolean));
    for (const character of splitCharacters) {
      details.push(["Part of", `${character} U+${formatHex(character.codePointAt(0), 4)}`]);
    }
    details.push(["Index", String(context.index)]);
  }
  const drawDetail = ([term, value]) => [
    createElement("dt", "", term),
    createElement("dd", "", value),
  ];
  return createElement("dl", "", ...details.flatMap(drawDetail));
}

function drawMergeHistory(vocabulary, id) {
  const drawNote = (note) => [createElement("p", "muted", note)];
  if (vocabulary.kinds[id]) return drawNote(KIND_NOTES[vocabulary.kinds[id]]);
  if (!vocabulary.ranks.size) return drawNote("This tokenizer has no merges.");
  const mergeCounts = vocabulary.countMergeUses(id);
  if (!mergeCounts)
    return drawNote("This token is unreachable: no sequence of merges produces it.");
  if (!mergeCounts.size) return drawNote("A base token. It needs no merge.");
  const steps = Array.from(mergeCounts, ([rank, count]) => {
    const [left, right] = vocabulary
      .getMergePair(rank)
      .map((part, index) => drawChip(vocabulary, part, index));
    const pair = createElement("span", "pair", left, " + ", right);
    if (count > 1) pair.append(` ×${count}`);
    return createElement(
      "li",
      "",
      pair,
      createElement("span", "number", `#${formatNumber(rank + 1)}`),
    );
  });
  const header = createElement("h3", "", "Merges that built it", createElement("span", "", "rank"));
  return [header, createElement("ol", "merges", ...steps)];
}
