"""The pytest plugin: starts the virtual GPU in each worker, and skips the tests that ask for more than it has."""

import pytest

import virtual_gpu

virtual_gpu.install()


def pytest_report_header():
    return f"virtual GPUs: {', '.join(f'sm_{number}' for number in virtual_gpu.architectures)}"


def pytest_runtest_setup(item):
    if item.get_closest_marker("huge"):
        pytest.skip("It would take too long on the virtual GPU.")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except virtual_gpu.NeedsRealGpu as error:
        pytest.skip(str(error))
