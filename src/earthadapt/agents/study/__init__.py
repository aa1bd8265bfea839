"""Settings and recipes of an agent study. Like `earthadapt.study`, it is in no key."""
