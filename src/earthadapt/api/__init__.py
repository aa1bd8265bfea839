"""The Python interface to finished studies and exported models: `load_study` and `load_model`.

`study` reads scores and predictions, `model` predicts, and `network` holds all that needs torch.
"""
