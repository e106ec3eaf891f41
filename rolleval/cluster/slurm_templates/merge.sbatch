#!/bin/bash
@{directives}
#SBATCH --requeue

# Scores a rolleval run once its parts have ended, or says which rows are missing.
@{setup}

exec @{command}
