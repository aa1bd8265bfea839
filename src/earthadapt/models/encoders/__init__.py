"""One file an encoder kind, each registered in earthadapt.methods.registry."""
