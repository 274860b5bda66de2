"""The sweep engine, in the order that a call goes through it.

api        `sweep`
job        puts the rest together
grid       the axes and seeds, and the runs that they make
request    the user's factories and stopping rules
survey     one trace of a run: is it sound, and what does it cost?
run        what is computed: one run's start, steps and end
tracing    `run`, as functions of a point and a seed
rewrites   faster forms of two operations, for a CPU
layout     how many runs make a tile, and what they share
programs   those functions, compiled for a tile
xla        the compiler's options, and the cache of executables; `sums` chooses two options
tiles      one batch of tiles from start to end
local      batches on this machine's threads and devices
cluster    batches on Dask workers
table      finished runs, and the Dataset
store      finished runs on disk; `identity` says which sweep they belong to
"""
