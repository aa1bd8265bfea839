"""The adaptation algorithms, for any PyTorch model: TTT-MMR (`ttt`) and `assimilation`.

They know nothing of studies or tile stores. `earthadapt.methods` runs them in the workflow.
"""
