"""Sources of weights, their names and layouts, and the plan that copies them into the engine."""
