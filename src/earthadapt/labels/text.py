"""From bytes to text, and from text to cells."""

import codecs
import re


def decoded(content: bytes) -> str:
    """Decode UTF-8, 16 or 32, and otherwise what Windows writes in western Europe."""
    if content.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return content.decode("utf-32", errors="replace")
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", errors="replace")
    if content[:2].count(0) == 1:
        return content.decode("utf-16-le" if content[0] else "utf-16-be", errors="replace")
    try:
        return content.decode("utf-8-sig")
    except UnicodeError:
        return content.removeprefix(codecs.BOM_UTF8).decode("cp1252", errors="replace")


def as_cell(text: str) -> str:
    """Escape text for a CSV file, so that no spreadsheet takes it for a formula."""
    is_number = re.fullmatch(r"[-+]?\d+(\.\d+)?", text)
    return f"'{text}" if text.startswith(("=", "+", "-", "@")) and not is_number else text
