import os

import pytest


def pytest_collection_modifyitems(items):
    """The interpreter is slow, so a case is in the default run only if it brings two new values, or its only one."""
    if os.environ.get("TRITON_INTERPRET") != "1":
        return
    seen = set()
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        is_interpreted = item.path.name == "test_ops.py" and parameters.get("backend") == "triton"
        if is_interpreted and not item.get_closest_marker("slow"):
            values = {(item.originalname, name, repr(value)) for name, value in parameters.items()}
            if len(values - seen) < min(2, len(values) - 1) or parameters.get("vocabulary", 1001) != 1001:
                item.add_marker(pytest.mark.slow)
            else:
                seen |= values
