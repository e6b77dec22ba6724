"""The gate, and the rules for changing a model's champion."""
