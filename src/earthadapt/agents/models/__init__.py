"""Running agents through Inspect AI: hosted models, local vision-language models and scripts."""
