"""An agent study's scores, figures and tables."""
