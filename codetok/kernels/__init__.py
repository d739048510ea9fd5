"""Numba kernels. They need no compiler at install time, and they release the GIL.

When you edit a kernel: import each helper and constant by name, so that it is part of the cache
key; allocate in Python; return at most one integer; pad byte arrays with
`arrays.join_with_padding`; and avoid `:=` in a condition, which Numba cannot type.

Merges equal `BpeTrainer`'s because ties go to the smallest pair of ids, bytes are numbered in the
order of their byte-level characters, and Unicode classes come from the regex engine of
`tokenizers`. Python's `regex` and `unicodedata` each differ from it on thousands of code points.
"""
