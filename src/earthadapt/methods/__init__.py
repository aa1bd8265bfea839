"""How each method predicts on unlabelled tiles, behind one interface."""
