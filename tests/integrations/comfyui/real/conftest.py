import pytest

from tests.integrations.comfyui.real.comfy_server import started


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    """Every convolution and linear layer has a winner there."""
    with started(tmp_path_factory.mktemp("comfyui"), "fake") as server:
        yield server
