"""Where tiles come from. Each source ends in a tile store."""
