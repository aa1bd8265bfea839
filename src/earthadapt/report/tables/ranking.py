"""The order of the fine-tuned encoders, beside the published one."""

from itertools import product

import pandas as pd

from earthadapt.report.content import Content
from earthadapt.report.ranking import agreement, encoder_order, fine_tuning_scores
from earthadapt.report.tables.base import Table, arrange, number
from earthadapt.study.report_options import ALL_TASKS


def encoder_ranking(content: Content) -> Table:
    places, comparisons = [], []
    for split, task in product(content.splits, (ALL_TASKS, *content.tasks)):
        column = content.split_title(split), task
        order = encoder_order(fine_tuning_scores(content), split, task)
        places += [(name, *column, str(place)) for place, name in enumerate(order, start=1)]
        if found := agreement(content, split, task):
            comparisons.append(("Kendall's tau", *column, number(found.tau, 2)))
            comparisons.append(("Encoders compared", *column, str(found.encoders)))
    caption = (
        "Each encoder's place after fine-tuning with all labels, by its mean rank over seeds, and "
        f"under {ALL_TASKS} over tasks too. Only encoders with every run are placed."
    )
    if comparisons:
        caption += " Tau compares this order with the published one, on the encoders in both."
    cells = pd.DataFrame(places + comparisons, columns=["encoder", "group", "column", "text"])
    return arrange(cells, ["encoder"], caption)
