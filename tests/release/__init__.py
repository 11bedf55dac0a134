"""Programs written against the release 9a1f536 keep working, and its files keep opening.

`write.py` ran the modules here on that release, and left its files and results in `9a1f536/`. They
use only its public calls: when a test fails, mend the product, and leave both as they are. Loaded
values are compared exactly. Computed ones are compared closely, since their bits may change.

`version1/` holds the first sample of each format, which the tests of the readers use.
"""

from pathlib import Path

SAMPLES = Path(__file__).with_name("9a1f536")
