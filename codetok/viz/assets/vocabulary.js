// One tokenizer's tokens and merges.

// A queued merge is one number, rank * RANK_STRIDE + position, so the lowest rank comes first and
// ties go to the leftmost pair.
const RANK_STRIDE = 2 ** 28;
const REMOVED = -1;

class MinHeap {
  items = [];

  push(item) {
    const { items } = this;
    let index = items.length;
    while (index > 0 && items[(index - 1) >> 1] > item) {
      items[index] = items[(index - 1) >> 1];
      index = (index - 1) >> 1;
    }
    items[index] = item;
  }

  pop() {
    const { items } = this;
    const [minimum, last] = [items[0], items.pop()];
    if (!items.length) return minimum;
    let index = 0;
    for (let child = 1; child < items.length; child = 2 * index + 1) {
      if (child + 1 < items.length && items[child + 1] < items[child]) child++;
      if (items[child] >= last) break;
      items[index] = items[child];
      index = child;
    }
    items[index] = last;
    return minimum;
  }
}

class Vocabulary {
  #texts = new Map();

  constructor({ name, spellings: tokenStrings, contents, byteLevel, merges, kinds }) {
    const size = tokenStrings.length;
    Object.assign(this, { name, tokenStrings, byteLevel, merges, kinds, size });
    this.contents = Object.assign([...tokenStrings], contents);
    this.tokenToId = new Map();
    tokenStrings.forEach((tokenString, id) => tokenString && this.tokenToId.set(tokenString, id));
    this.ranks = new Map();
    this.results = [];
    for (let rank = 0; 2 * rank < merges.length; rank++) {
      const [left, right] = this.getMergePair(rank);
      const result = this.tokenToId.get(tokenStrings[left] + tokenStrings[right]);
      this.results.push(result);
      if (result !== undefined) this.ranks.set(left * this.size + right, rank);
    }
  }

  has(id) {
    return Boolean(this.tokenStrings[id]);
  }

  getMergePair(rank) {
    return [this.merges[2 * rank], this.merges[2 * rank + 1]];
  }

  getBytes(id) {
    return fromByteLevelString(this.contents[id]);
  }

  getText(id) {
    if (!this.#texts.has(id)) this.#texts.set(id, decodeWithSurrogates(this.getBytes(id)));
    return this.#texts.get(id);
  }

  decode(ids) {
    const text = utf8Decoder.decode(
      fromByteLevelString(ids.map((id) => this.contents[id]).join("")),
    );
    return this.byteLevel ? text : text.replace(/^ /, "");
  }

  /** Apply the merges to `ids` in O(n log n), because one word may be an entire file. */
  merge(ids, onMerge) {
    const end = ids.length;
    const next = ids.map((_, index) => index + 1);
    const previous = ids.map((_, index) => index - 1);
    const queue = new MinHeap();
    const getRank = (index) =>
      next[index] < end ? this.ranks.get(ids[index] * this.size + ids[next[index]]) : undefined;
    const enqueueMerge = (index) => {
      const rank = getRank(index);
      if (rank !== undefined) queue.push(rank * RANK_STRIDE + index);
    };

    for (let index = 0; index < end; index++) enqueueMerge(index);
    while (queue.items.length) {
      const item = queue.pop();
      const rank = Math.floor(item / RANK_STRIDE);
      const index = item - rank * RANK_STRIDE;
      if (ids[index] === REMOVED || getRank(index) !== rank) continue;
      onMerge?.(rank);
      ids[index] = this.results[rank];
      ids[next[index]] = REMOVED;
      next[index] = next[next[index]];
      if (next[index] < end) previous[next[index]] = index;
      if (previous[index] >= 0) enqueueMerge(previous[index]);
      enqueueMerge(index);
    }
    return ids.filter((id) => id !== REMOVED);
  }

  /** Map each merge rank that builds token `id` to its use count, in order; null if unreachable. */
  countMergeUses(id) {
    const symbols = Array.from(this.tokenStrings[id], (character) => this.tokenToId.get(character));
    if (symbols.includes(undefined)) return null;
    const mergeCounts = new Map();
    const merged = this.merge(symbols, (rank) =>
      mergeCounts.set(rank, (mergeCounts.get(rank) ?? 0) + 1),
    );
    return merged.length === 1 ? mergeCounts : null;
  }
}
