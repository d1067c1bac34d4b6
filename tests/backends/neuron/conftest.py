import pytest


@pytest.fixture(
    params=[pytest.param("stand-in", marks=pytest.mark.xla), pytest.param("chip", marks=pytest.mark.neuron)]
)
def neuron(request):
    if request.param == "stand-in":
        request.getfixturevalue("machine").install_sdk().plug_in()
