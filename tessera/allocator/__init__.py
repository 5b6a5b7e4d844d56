"""Choose a plan, a rung for each unit, that minimizes predicted KL within a budget."""
