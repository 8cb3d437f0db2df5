"""Which names say left or right."""

import re
from collections.abc import Iterator

_SIDES = {"left": "right", "Left": "Right", "LEFT": "RIGHT", "l": "r", "L": "R"}
_SIDES |= {right: left for left, right in _SIDES.items()}
WORD = re.compile(r"(?<![A-Za-z])(left|right|LEFT|RIGHT)(?![a-z])|(Left|Right)(?![a-z])")
_SHORT_WORD = re.compile(r"(?<![A-Za-z])[A-Za-z]{1,2}(?![A-Za-z])")  # Such as FL, or the l of l_foot.


def others(name: str) -> Iterator[str]:
    """What the name's twin on the other side might be called."""
    if WORD.search(name):
        yield WORD.sub(lambda word: _SIDES[word[0]], name)
        return
    letters = (at for word in _SHORT_WORD.finditer(name) for at in range(*word.span()) if name[at] in _SIDES)
    yield from (name[:at] + _SIDES[name[at]] + name[at + 1 :] for at in letters)
