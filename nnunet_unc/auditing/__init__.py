"""Which references are likely to be wrong, judged by predictions that did not see them."""
