"""A study's report: its findings, figures, LaTeX tables and HTML page.

Start at `build`, which lists every figure and table, and has the job that writes them. Each is a
function of `content.Content`, which holds the study's records and scores.
"""
