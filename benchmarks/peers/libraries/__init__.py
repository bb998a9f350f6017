"""One module for each library under test: its settings, and a rank that uses it."""
