"""The tests that need a real GPU are collected only when one is asked for."""


def pytest_ignore_collect(collection_path, config):
    if collection_path.name == "test_torch_on_gpu.py" and config.getoption("device") != "gpu":
        return True
    return None
