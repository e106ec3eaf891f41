# pool = "slurm" in a watch file. Start the pool's worker on a login node, in rolleval's Python environment.
# Each flow run is a Slurm job with a GPU. To ask for other resources, copy this file to slurm.yaml beside the watch file.
type: process
description: rolleval's parts, as Slurm jobs with a GPU each.
job_configuration:
  stream_output: true
  # Keys reach the job in the worker's environment, which srun passes on.
  command: |
    bash -c '
      job="rolleval-$PREFECT__FLOW_RUN_ID"
      # These name a port on the loopback of the login node, which a job cannot reach.
      unset PREFECT__CONTROL_PORT PREFECT__CONTROL_TOKEN
      # On a signal srun would kill the part at once, while scancel lets it save its answers.
      trap "scancel --name=$job" TERM INT
      srun --job-name="$job" --export=ALL --chdir=/tmp --ntasks=1 \
        --gres=gpu:1 --cpus-per-task=4 --time=4:00:00 \
        python -m prefect.engine &
      # A signal ends the first wait early.
      wait $! || wait $!
    '
