"""Active learning for `bgdebias review`: which clips to label next, and the page on which to label them."""
