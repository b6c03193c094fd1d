"""The links that a state's chain is made of: bases, maps, pools and joins. `link.py` describes their interface."""
