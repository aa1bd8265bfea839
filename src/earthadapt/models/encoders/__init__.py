"""The encoders, by family. `earthadapt.models.registry` names each kind's settings and builder.

base.py defines what an encoder is, and loading.py loads published weights. The three settings
modules and band_matching.py import no torch. torchgeo, terratorch and rslearn are optional, so
they are imported only inside the functions that build their networks.
"""
