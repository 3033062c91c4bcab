import pytest
import torch


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    """Makes it the default one."""
    with torch.device(request.param):
        yield torch.device(request.param)
