"""The part of a test's combinations of arguments that runs without `--full-matrix`.

Under `@pytest.mark.in_turns("case")`, the values of `case` take turns with the combinations of the
other arguments, so that each of either runs at least once. The value given as `always=` meets every
combination. Modes and devices stay out of the turns: whatever runs, runs in each of them.
"""

from collections import defaultdict

_CROSSED = {"mode", "_current_device"}


def turn(config, one, among):
    """For a test that loops by itself, return the slice of the loop that falls to `one`."""
    if config.getoption("full_matrix"):
        return slice(None)
    return slice(list(among).index(one), None, len(among))


def thinned(items, *, emulated):
    """Return the items that have their turn, in their order."""
    tests, waiting = defaultdict(list), set()
    for item in items:
        if item.get_closest_marker("in_turns"):
            tests[item.parent, item.originalname].append(item)
    for cases in tests.values():
        waiting |= _waiting(cases, emulated)
    return [item for item in items if item not in waiting]


def _waiting(items, emulated):
    mark = items[0].get_closest_marker("in_turns")
    (name,) = mark.args
    others = [other for other in items[0].callspec.params if other not in {name, *_CROSSED}]
    rows, columns = _numbered(items, [name]), _numbered(items, others)
    period = min(max(rows), max(columns)) + 1
    always = {item for item in items if item.callspec.params[name] is mark.kwargs.get("always")}
    # A kernel costs the emulator two compilers, and tests/cuda already takes it through each rule.
    if emulated and always:
        return set(items) - always
    places = zip(items, rows, columns, strict=True)
    return {item for item, row, column in places if (row - column) % period} - always


def _numbered(items, names):
    """Number the items' distinct values of some arguments, which need not be hashable."""
    numbers = {}
    keys = (tuple(id(item.callspec.params[name]) for name in names) for item in items)
    return [numbers.setdefault(key, len(numbers)) for key in keys]
