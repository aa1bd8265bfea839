"""Write the generated files."""

from pathlib import Path

from reference.files import generated_files

for name, text in generated_files().items():
    (Path(__file__).parents[1] / name).write_text(text, encoding="utf-8", newline="\n")
    print(name)
