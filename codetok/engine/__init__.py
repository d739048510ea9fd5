"""The corpus-reading pipeline that every job uses: plan, read, select, process.

plan     once          `plan`: the ordered tasks, and a fingerprint of their input
read     in parallel   `batches`: a task's documents, and a small summary of them
select   in order      `selection`: which documents to keep, based on the summaries only
process  in parallel   `runner`: a job counts or packs the selected documents

A task returns a result, which is sent to the driver, and a payload, which stays on the worker.
On a cluster, text is therefore processed by the worker that read it.

A non-seekable file is one task with many batches, and such tasks are scheduled round-robin. Each
read is a pure function of its position (the open file is only a cache), so Dask can retry any read.
A `ResumeState` records the position of every active task.

Deduplication is single-pass. A summary contains a sketch of each document, and the select step
indexes the sketches of kept documents. A resumed run rebuilds that index from a journal in the
checkpoint directory. The number of open streams is fixed during deduplication, so that the output
is independent of the worker count.
"""
