"""The rules for the source's layout that import-linter cannot hold."""

from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_no_package_has_more_than_ten_loose_modules():
    modules = [path for top in ("sdk", "engine", "multimodal", "parsers") for path in (ROOT / top).rglob("*.py")]
    counts = Counter(str(path.parent.relative_to(ROOT)) for path in modules if path.name != "__init__.py")
    assert counts and not {package: count for package, count in counts.items() if count > 10}
