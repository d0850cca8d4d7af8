"""Config generation for `bgdebias prepare`."""
