"""The record that every detector reads: each op, the line that made it, and what is known of each tensor."""
