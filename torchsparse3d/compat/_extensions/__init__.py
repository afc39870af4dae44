"""Stand-ins for the extensions that repositories compile. `_finder.py` gives their import names."""
