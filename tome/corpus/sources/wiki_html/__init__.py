"""Wikimedia's HTML dumps, in which the wiki has already expanded every template."""
