// DOM elements for tokens. User text enters the DOM only as text nodes and attribute values.

const SHADE_COUNT = 4;
// Whitespace, invisible characters, and combining marks whose base letter is in another token.
const INVISIBLE = String.raw`[\p{C}\p{Z}\p{Default_Ignorable_Code_Point}\u2800]`;
const ACCENT = String.raw`[\p{Mn}\p{Me}]`;
const NEEDS_MARKER = new RegExp(
  `( +|${INVISIBLE}|${ACCENT}(?<=(?:^|${INVISIBLE})${ACCENT}+))`,
  "u",
);
const LONG_RUN = /(\s)\1{3,}|(.)\2{7,}/gu;
const WHITESPACE_CLASS = { " ": "space", "\t": "tab", "\n": "newline", "\r": "return" };

const getById = (id) => document.getElementById(id);
const formatNumber = (count) => count.toLocaleString("en");
const pluralize = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;

function createElement(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

function drawText(parent, text) {
  text
    .split(NEEDS_MARKER)
    .forEach((part, index) => part && parent.append(index % 2 ? drawMarker(part) : part));
  return parent;
}

function drawMarker(part) {
  const whitespace = WHITESPACE_CLASS[part[0]];
  if (whitespace) return createElement("span", whitespace, part === "\r" ? "" : part);
  const codePoint = part.codePointAt(0);
  if (ESCAPED_BYTE.test(part))
    return createElement("span", "code byte", formatHex(codePoint - ESCAPED_BYTE_BASE));
  return createElement("span", "code", `U+${formatHex(codePoint, 4)}`);
}

function drawToken(vocabulary, id, shade, text = vocabulary.getText(id)) {
  const token = createElement(
    "span",
    `token shade-${shade % SHADE_COUNT} ${vocabulary.kinds[id] ?? ""}`,
  );
  token.dataset.id = id;
  return drawText(token, text);
}

/** Draw a chip: a standalone token on one line, with visible whitespace. */
function drawChip(vocabulary, id, shade = 0) {
  return createElement("span", "chip tokens show-whitespace", drawToken(vocabulary, id, shade));
}

/** Draw a chip with long runs of one character shown as counts, to distinguish similar tokens. */
function drawRunLengthChip(vocabulary, id) {
  const chip = drawChip(vocabulary, id);
  const token = chip.firstChild;
  token.replaceChildren();
  splitByRegex(vocabulary.getText(id), LONG_RUN, (part, isRun) => {
    const characters = [...part];
    drawText(token, isRun ? characters[0] : part);
    if (isRun) token.append(createElement("span", "code", `×${characters.length}`));
  });
  return chip;
}

/** Return the multi-byte characters that span the start and the end of the token at `index`. */
function findSplitCharacters(vocabulary, ids, index) {
  if (!ESCAPED_BYTE.test(vocabulary.getText(ids[index]))) return {};
  const joinContents = (from, to) =>
    ids
      .slice(Math.max(from, 0), to)
      .map((id) => vocabulary.contents[id])
      .join("");
  const [before, current] = [joinContents(index - 3, index), joinContents(index, index + 1)];
  const bytes = fromByteLevelString(before + current + joinContents(index + 1, index + 4));
  const findCharacterAcross = (boundary) => {
    const leadDistance = [1, 2, 3].find(
      (distance) => getUtf8Length(bytes[boundary - distance] ?? 0) > distance,
    );
    if (!leadDistance) return undefined;
    const end = boundary - leadDistance + getUtf8Length(bytes[boundary - leadDistance]);
    return {
      character: decodeCharacterAt(bytes, boundary - leadDistance),
      bytesAfter: end - boundary,
    };
  };
  return {
    first: findCharacterAcross(before.length),
    last: findCharacterAcross(before.length + current.length),
  };
}
