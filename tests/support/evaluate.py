"""Print the value of an expression that may use `finish` and `plan_of`, for `OwnCode.value_of`."""

import sys

from tests.support import released

if __name__ == "__main__":
    print("\n", repr(eval(sys.argv[1], vars(released))))
