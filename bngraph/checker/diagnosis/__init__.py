"""Says in the rule's own names why a gradient is wrong. Nothing here bears on a verdict."""
