"""How much memory does training take?"""
