"""The links that states are made of: bases, maps, pools and joins. Each offers the planner its ways to be read."""
