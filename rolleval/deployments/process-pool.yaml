# rolleval deploy WATCH_FILE
# Each flow run is a child process of `prefect worker start`, with the worker's environment and GPUs.
type: process
description: rolleval's flow runs, as processes on the worker's machine.
# Runs of one model, and local models on one machine, also wait for one another.
concurrency_limit: 4
job_configuration:
  stream_output: true
