"""The values that pass between decoder layers: their data flow, their storage and their gradients."""
