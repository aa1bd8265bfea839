"""One file an encoder kind, each registered in earthadapt.study.registry."""
