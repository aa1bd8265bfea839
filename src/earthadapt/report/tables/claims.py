"""The paper's claims, as this study finds them."""

import pandas as pd

from earthadapt.evaluation.claims import CLAIMS, MARGIN
from earthadapt.report.content import Content
from earthadapt.report.tables.base import ABSENT, Table, number
from earthadapt.runtime.locations import claims_file

TITLES = ("Claim", "Tested on", "Verdict", "Estimate", "95% interval")


def claims_table(content: Content) -> Table | None:
    """Return the table that opens the page, if the study has the runs for any claim."""
    rows = [
        [
            CLAIMS[claim],
            content.split_title(split),
            verdict,
            number(estimate),
            ABSENT if pd.isna(low) else f"{number(low)} to {number(high)}",
        ]
        for claim, split, estimate, low, high, verdict in pd.read_csv(
            claims_file(content.settings.study)
        ).itertuples(index=False)
    ]
    if not rows:
        return None
    drawn = "blocks of test tiles and of seeds"
    if content.scores["seed"].nunique() == 1:
        drawn = "blocks of test tiles; with one seed, it leaves out the chance in training"
    caption = (
        f"{_scope(content)} An estimate is the difference in score in the claim's favour, as a "
        f"mean over tasks. Its interval comes from resampling {drawn}. A claim is supported if "
        "its whole interval lies above 0, and contradicted if it lies below. Training from "
        f"scratch counts as competing if it is less than {MARGIN} behind."
    )
    return Table([("", title) for title in TITLES], rows, text_columns=3, caption=caption)


def _scope(content: Content) -> str:
    published, splits = content.settings.published_tiles, content.results.splits
    if all(published.get(task) == len(splits[task].lon) for task in content.tasks):
        return "These claims are tested on the paper's tiles, with this study's tasks and encoders."
    return "This study has other data than the paper. It tests the claims there, and not the paper."
