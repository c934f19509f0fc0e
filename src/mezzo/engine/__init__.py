"""Op rules, and how a policy reaches a module."""
