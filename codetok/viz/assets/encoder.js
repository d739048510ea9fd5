// Encodes text with the same pipeline as `tokenizers`. page/encoder_spec.py builds the spec.

const MAX_CACHED_WORDS = 200_000;
const MAX_CACHED_WORD_LENGTH = 256;

/** Call `onPart(part, isMatch)` for each non-empty match and each non-empty gap between them. */
function splitByRegex(text, regex, onPart) {
  let position = 0;
  for (const { 0: match, index } of text.matchAll(regex)) {
    if (index > position) onPart(text.slice(position, index), false);
    if (match) onPart(match, true);
    position = index + match.length;
  }
  if (position < text.length) onPart(text.slice(position), false);
}

// A stage is a function that takes the next handler and returns a handler for a text segment.

function createAddedTokenStage(tokens, emit) {
  if (!tokens.length) return (next) => next;
  const tokenToId = new Map(tokens);
  const escaped = tokens.map(([tokenString]) => tokenString.replace(/[$()*+.?[\\\]^{|}]/g, "\\$&"));
  const regex = new RegExp(escaped.join("|"), "gu");
  return (next) => (text) =>
    splitByRegex(text, regex, (part, isMatch) =>
      isMatch ? emit([tokenToId.get(part)]) : next(part),
    );
}

function createNormalizerStage(form, normalisable) {
  const runRegex = new RegExp(`${normalisable}+`, "gu");
  return (next) => (text) => next(text.replace(runRegex, (run) => run.normalize(form)));
}

function createSplitStage({ prefix, pattern, keepMatches, keepGaps }) {
  if (prefix) return (next) => (text) => next(text.startsWith(prefix) ? text : prefix + text);
  const regex = new RegExp(pattern, "gu");
  return (next) => (text) =>
    splitByRegex(text, regex, (part, isMatch) => (isMatch ? keepMatches : keepGaps) && next(part));
}

class Encoder {
  #cache = new Map();
  #output;

  constructor(vocabulary, spec) {
    Object.assign(this, { vocabulary, spec });
    this.byteIds = CHARACTER_OF_BYTE.map(
      (byte) => vocabulary.tokenToId.get(byte) ?? spec.unknownId,
    );
    const emit = (ids) => this.#emit(ids);
    const stages = [
      createAddedTokenStage(spec.rawTokens, emit),
      ...spec.forms.map((form) => createNormalizerStage(form, spec.normalisable)),
      createAddedTokenStage(spec.normalisedTokens, emit),
      ...spec.steps.map(createSplitStage),
    ];
    this.runPipeline = stages.reduceRight(
      (next, stage) => stage(next),
      (word) => emit(this.#encodeWord(word)),
    );
  }

  encode(text) {
    this.#output = { ids: [], startsSplit: [] };
    if (text) this.runPipeline(text);
    return this.#output;
  }

  #emit(ids) {
    for (let index = 0; index < ids.length; index++) {
      this.#output.ids.push(ids[index]);
      this.#output.startsSplit.push(index ? 0 : 1);
    }
  }

  #encodeWord(word) {
    if (word.length > MAX_CACHED_WORD_LENGTH) return this.#encodeWordUncached(word);
    if (this.#cache.size > MAX_CACHED_WORDS) this.#cache.clear();
    if (!this.#cache.has(word)) this.#cache.set(word, this.#encodeWordUncached(word));
    return this.#cache.get(word);
  }

  #encodeWordUncached(word) {
    const wordId = this.spec.ignoreMerges
      ? this.vocabulary.tokenToId.get(toByteLevelString(word))
      : undefined;
    if (wordId !== undefined) return [wordId];
    const ids = [];
    // As in `tokenizers`, a byte with no token is dropped unless there is an unknown token.
    for (const byte of utf8Encoder.encode(word)) {
      if (this.byteIds[byte] !== null) ids.push(this.byteIds[byte]);
    }
    return this.vocabulary.merge(ids);
  }
}

/** Return `{ encoder }` if its ids match `tokenizers` in every case, else `{ disabledReason }`. */
function createVerifiedEncoder(
  vocabulary,
  { recipe: spec, checks: testCases, obstacle: disabledReason },
) {
  if (disabledReason) return { disabledReason };
  try {
    const encoder = new Encoder(vocabulary, spec);
    const passesSelfTest = testCases.every(
      ([text, ids]) => encoder.encode(text).ids.join() === ids.join(),
    );
    return passesSelfTest
      ? { encoder }
      : { disabledReason: "the ids from the page's encoder differ from those of tokenizers" };
  } catch (error) {
    return { disabledReason: `this browser can't run its regex (${error.name})` };
  }
}
