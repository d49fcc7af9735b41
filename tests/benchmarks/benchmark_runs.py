"""Runs the benchmark commands without their processes, and reads their tables."""

import warnings

import pytest
import torch

from benchmarks import __main__ as command
from benchmarks import findings, staged


@pytest.fixture(autouse=True)
def jobs_in_this_process_on_the_cpu(monkeypatch):
    def run_jobs(jobs, at_once, deadline):
        with warnings.catch_warnings():
            return [(name, job(deadline)()) for name, job in jobs.items()]

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(findings, "run_jobs", run_jobs)
    monkeypatch.setattr(command, "run_jobs", run_jobs)
    monkeypatch.setattr(staged, "measure_copy_rate", lambda device: 1e10)


def table_rows(capsys):
    """The cells of the Markdown tables that were printed, without their headings."""
    lines = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
    return [cells for cells, below in zip(lines, [*lines[1:], [""]], strict=True) if "---" not in (cells[0], below[0])]
