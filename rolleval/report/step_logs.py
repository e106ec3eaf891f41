"""Log a training run's scores by step to MLflow, TensorBoard and Weights & Biases."""

import logging
import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from pathlib import Path

from rolleval.command_results import Curve
from rolleval.config import RunConfig
from rolleval.report.tracking import mlflow_experiment, reaching_mlflow
from rolleval.store.manifest import digest_of
from rolleval.text import excerpt

log = logging.getLogger(__name__)

_Figures = dict[int, dict[str, float]]
"""Values by step, in rising order, and then by name."""


def log_by_step(config: RunConfig, curves: Sequence[Curve], logged_runs: Container[str] = ()) -> None:
    """Log the curves of one pattern wherever its config says. A tracker that fails is only warned of."""
    names = list(dict.fromkeys(curve.series for curve in curves))
    for name in names:
        of_series = [curve for curve in curves if curve.series == name]
        # A pattern may match several training runs, whose steps must not be logged over each other.
        subject = config.model if len(names) == 1 else name
        key = digest_of([subject, config.method, of_series[0].protocol.digest, config.store], 12)
        _log_series(config, name, key, _figures(of_series, ()), _figures(of_series, logged_runs))


def _log_series(config: RunConfig, name: str, key: str, every: _Figures, new: _Figures) -> None:
    if not new:
        return
    trackers: dict[str, tuple[object, Callable[[], None]]] = {
        "MLflow": (config.mlflow, lambda: _to_mlflow(name, key, every)),
        "TensorBoard": (config.tensorboard, lambda: _to_tensorboard(config.tensorboard or "", name, key, every)),
        "Weights & Biases": (config.wandb, lambda: _to_wandb(name, key, new)),
    }
    for title, (is_wanted, send) in trackers.items():
        try:
            if is_wanted:
                send()
                log.info("Logged %s by step to %s.", name, title)
        except Exception as error:  # Each library lets its own errors through, and the scores are stored by now.
            log.warning("The scores are stored, but could not be logged to %s: %s", title, excerpt(str(error), 300))


def _figures(curves: Sequence[Curve], without_runs: Container[str]) -> _Figures:
    figures: _Figures = defaultdict(dict)
    for curve in curves:
        for point in (point for point in curve.points if point.run_id not in without_runs):
            by_task = {f"{task}/acc": acc for task, acc in point.tasks.items()}
            metrics = {"acc": point.acc, **by_task, **point.continuous}
            for name, metric in metrics.items():
                ends = {"": metric.value, "_low": metric.low, "_high": metric.high}
                figures[point.step] |= {f"{curve.benchmark}/{name}{end}": value for end, value in ends.items()}
    return dict(sorted(figures.items()))


def _to_mlflow(name: str, key: str, figures: _Figures) -> None:
    from mlflow import MlflowClient
    from mlflow.entities import Metric

    with reaching_mlflow(name):
        client = MlflowClient()
        now = int(1000 * time.time())
        experiment = mlflow_experiment(client)
        known = client.search_runs([experiment], f"tags.`rolleval.series` = '{key}'")
        run = (known[0] if known else client.create_run(experiment, tags={"rolleval.series": key}, run_name=name)).info
        names = {metric for of_step in figures.values() for metric in of_step}
        logged = {(m.key, m.step, m.value) for metric in names for m in client.get_metric_history(run.run_id, metric)}
        for step, of_step in figures.items():
            new = [Metric(key, value, now, step) for key, value in of_step.items() if (key, step, value) not in logged]
            client.log_batch(run.run_id, metrics=new)
        client.set_terminated(run.run_id)


def _to_tensorboard(location: str, name: str, key: str, figures: _Figures) -> None:
    from tensorboard.summary import Writer

    folder = Path(location).expanduser() / f"{re.sub(r'[^A-Za-z0-9]+', '-', name).strip('-')[-40:]}-{key[:6]}"
    # TensorBoard drops all later steps when an earlier one arrives, so the whole curve replaces what was there.
    earlier = list(folder.glob("events.out.tfevents.*"))
    writer = Writer(str(folder))
    for step, of_step in figures.items():
        for tag, value in of_step.items():
            writer.add_scalar(tag, value, step)
    writer.close()
    for path in earlier:
        path.unlink()


def _to_wandb(name: str, key: str, figures: _Figures) -> None:
    import wandb

    project = os.environ.get("WANDB_PROJECT") or "rolleval"
    settings = wandb.Settings(silent=True, console="off")
    with wandb.init(project=project, name=name, id=key, resume="allow", settings=settings) as run:
        # Its own step may only rise, while an older checkpoint may be scored later.
        run.define_metric("*", step_metric="train/global_step")
        for step, of_step in figures.items():
            run.log({"train/global_step": step, **of_step})
