"""Do costs grow in a longer or a larger run?"""
