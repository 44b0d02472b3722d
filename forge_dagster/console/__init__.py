"""The web pages for those who decide."""
