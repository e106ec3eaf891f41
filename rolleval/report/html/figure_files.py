"""Save a report's figures as files, for a paper or a slide."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from rolleval.datasets.catalog import benchmark_named
from rolleval.report.html import charts, views
from rolleval.report.html.charts import Drawing, save_figure
from rolleval.report.output_files import sink
from rolleval.runs.run import Run


def save_figures(drawn: Sequence[Drawing], runs: Sequence[Run], folder: Path, formats: Sequence[str]) -> list[Path]:
    paths = []
    times: Counter[str] = Counter()
    for drawing in (*drawn, *(_heat_maps(runs[0]) if len(runs) == 1 else ())):
        name = re.sub(r"[\W_]+", "-", drawing.title.lower().replace("'", ""))[:80].strip("-")
        times[name] += 1
        for format in dict.fromkeys(formats):
            stem = f"{name}-{times[name]}" if times[name] > 1 else name
            path = folder.absolute() / f"{stem}.{format}"
            paths.append(path)
            with sink(str(path), "--figures") as file:
                save_figure(drawing, file, format)
    return paths


def _heat_maps(run: Run) -> Iterator[Drawing]:
    """Draw the heat maps, which in the report are tables."""
    for name, figures in run.result.benchmarks.items():
        titles = benchmark_named(name).tasks
        subsets = figures.groups.get("subset", {})
        if not (titles and run.result.complete and figures.scored):
            continue
        for heat_map in views.heat_maps(name, figures):
            cells = {
                domain: [subsets[subset].metrics["acc"] if subset else None for subset in row]
                for domain, row in heat_map.domains.items()
            }
            title = f"Accuracy by domain and task in {heat_map.release}"
            yield charts.heat_map(title, [titles[task] for task in heat_map.tasks], cells)
