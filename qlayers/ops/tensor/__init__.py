"""The small steps between the fused operations, as stages of a plan. Each is its own adjoint, or has a simple one."""
