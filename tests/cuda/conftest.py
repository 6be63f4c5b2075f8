import pytest


@pytest.fixture
def gpu(request, monkeypatch):
    """The stand-in's switches and counts. A real GPU has none."""
    if not request.config.option.stand_in_cuda:
        pytest.skip("this needs --stand-in-cuda")
    from fixtures import stand_in_cuda

    monkeypatch.setattr(stand_in_cuda, "GPU", stand_in_cuda.Gpu())
    return stand_in_cuda.GPU
