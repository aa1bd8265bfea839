"""Turns users' label files and published surveys into `Points`: positions with labels.

`files` reads any format into a `LabelTable`, `reader` makes points of its rows, and the `ledger`
lists the rows that were dropped or merged. The sources then cut a tile around each point.
"""
