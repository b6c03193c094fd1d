"""xSLUE's method: one model for many styles, the links between styles, and generation in a style."""
