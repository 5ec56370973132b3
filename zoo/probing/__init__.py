"""Looking inside: the named values, and what a caller asks to have recorded or edited."""
