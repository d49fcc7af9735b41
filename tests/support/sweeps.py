"""Which cases of a long list `make test` runs. `make test-all` runs them all."""

import pytest


def sweep(cases, quick=None):
    """The first `quick` cases, by default a fifth, and the rest marked as long."""
    quick = -(-len(cases) // 5) if quick is None else quick
    return [pytest.param(case, marks=[pytest.mark.long] * (nth >= quick)) for nth, case in enumerate(cases)]
