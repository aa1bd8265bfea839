"""The source `chips`, whose tiles are image files with their pixels untouched.

`source` gives the recipes, `files` reads images, and `index` lists the chips as a table of labels.
`importing` writes them as a tile store, and `eurosat` does so for the published set.
"""
