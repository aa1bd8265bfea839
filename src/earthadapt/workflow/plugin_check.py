"""Says whether a plug-in can be imported and takes its options. The workflow runs it."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from earthadapt.runtime.errors import USER_ERROR_STATUS, UserError
from earthadapt.runtime.plugins import Plugin, allow, with_options


def fault(kind: str, folder: str, arguments: list[str], options: dict[str, Any]) -> str | None:
    allow(Plugin(kind, Path(folder)))
    try:
        with redirect_stdout(sys.stderr):
            with_options(kind, arguments, options)
    except UserError as error:
        return str(error)
    except Exception as error:  # the user's module runs as it is imported
        return f"kind: importing {kind} raised {error!r}."
    return None


if __name__ == "__main__":
    if message := fault(**json.loads(sys.argv[1])):
        print(message)
        sys.exit(USER_ERROR_STATUS)
