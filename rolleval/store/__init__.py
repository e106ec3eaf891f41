"""The store: Parquet schemas, the manifest, and all I/O through fsspec.

docs/store.md lists the files that hold data. These are for bookkeeping:

datasets/<benchmark>/pins/<digest>.json              which revision a source's files gave
datasets/<benchmark>/listings/from-<digest>-….json   what a roll has pinned from one folder or bucket
answers/<model>/fingerprint-<variant>.json           an API model's listing, served names and replies to the probes
answers/<model>/outage-<variant>-<time>.json         replies were stored after an outage; whether a check followed
answers/<model>/context-<digest>.json                a local model's context with some options and GPUs
answers/<model>/weights-loaded                       empty; a local model's weights passed the checks at its start
runs/<run id>/parts/<name>.json                      an older --part job's receipts
runs/<run id>/attempts/<name>.json                   an attempt's estimate of its lost replies
runs/<run id>/checks/<name>.json                     an attempt's check of the model or judge: verdict and cost
runs/<run id>/stop.json                              the attempts that `rolleval stop` has asked to end
runs/<run id>/scores/<scoring id>/pruned.json        `prune` has freed the samples
datasets/<benchmark>/<revision>/unused.json          since when `prune` has found no use for these rows
batches/<model>/<variant>/<name>.order.json          a Batch API input file and its keys, written before the batch
batches/<model>/<variant>/<name>.created.json        the batch's id
batches/<model>/<variant>/<name>.collected.json      its answers are stored
leaderboards/<watch>/caps/<flow run>.json            what a roll has left of its cap, for Retry and Resume
listed/<digest>.json                                 a leaderboard in another store that lists this one's runs
"""
