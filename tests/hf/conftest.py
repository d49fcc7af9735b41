import pytest
import torch


@pytest.fixture
def compiled():
    torch.compiler.reset()
    yield lambda model, **options: torch.compile(model, fullgraph=True, backend="eager", **options)
    torch.compiler.reset()
