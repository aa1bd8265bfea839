"""A small package whose source the tests of code hashes edit. It is never imported."""
